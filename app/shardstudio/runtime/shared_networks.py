"""The networks that several families use: CLIP, the VAEs, and the blocks of FLUX.1 and FLUX.2."""

from dataclasses import replace
from typing import Any

from shardstudio.models.vae import scale_of
from shardstudio.runtime.network import (
    Cut,
    Example,
    Modules,
    Network,
    TokenRow,
    Units,
    block_units,
    children,
    present,
    with_ends,
)

BFL_ROW = TokenRow(
    (Cut("", ("hidden_states", "encoder_hidden_states"), {"img_ids": -2, "txt_ids": -2}),),
    joined="proj_out",
)


def bfl_blocks(model: Any) -> Units:
    return block_units(model, "transformer_blocks", "single_transformer_blocks")


def bfl_units(model: Any) -> Units:
    return with_ends(model, "x_embedder", bfl_blocks(model), ("norm_out", "proj_out"))


def _clip_units(model: Any) -> Units:
    """It is small, so it stays whole."""
    inside = "text_model." if hasattr(model, "text_model") else ""
    layers = [Modules((path,)) for path in children(model, f"{inside}encoder.layers")]
    head = Modules((f"{inside}final_layer_norm", *present(model, "text_projection")))
    return [[Modules((f"{inside}embeddings",)), *layers, head]]


def _clip_arguments(model: Any, example: Example) -> dict[str, Any]:
    ids = example.integers(1, model.config.max_position_embeddings)
    return {"input_ids": ids, "output_hidden_states": True}


def _vae_units(model: Any) -> Units:
    halves = ("encoder", "quant_conv"), ("decoder", "post_quant_conv")
    return [[Modules(present(model, *half)) for half in halves]]


def _vae_arguments(model: Any, example: Example) -> dict[str, Any]:
    if example.subject.method == "encode":
        return {"x": example.picture(3, scale_of(model.config))}
    return {"z": example.picture(model.config.latent_channels, 1)}


def _tiny_vae_arguments(model: Any, example: Example) -> dict[str, Any]:
    (tensor,) = _vae_arguments(model, example).values()
    return {"x": tensor}


def _set_tiles(vae: Any, side: int) -> None:
    vae.tile_sample_min_size, vae.tile_latent_min_size = side, side // scale_of(vae.config)


CLIP = Network(_clip_units, _clip_arguments, sees_picture=False)
AUTOENCODER = Network(_vae_units, _vae_arguments, set_tiles=_set_tiles)
NETWORKS = {
    "CLIPTextModel": CLIP,
    "AutoencoderKL": AUTOENCODER,
    "AutoencoderTiny": replace(AUTOENCODER, arguments=_tiny_vae_arguments),
}
