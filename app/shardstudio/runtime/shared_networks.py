"""The networks that several families use: CLIP, the VAEs, and the blocks of FLUX.1 and FLUX.2."""

from typing import Any

from shardstudio.models.vae import scale_of
from shardstudio.runtime.network import (
    Example,
    Modules,
    Network,
    Units,
    children,
    present,
    with_ends,
)


def bfl_blocks(model: Any) -> list[Modules]:
    paths = children(model, "transformer_blocks", "single_transformer_blocks")
    return [Modules((path,), is_block=True) for path in paths]


def bfl_units(model: Any) -> Units:
    units = [[block] for block in bfl_blocks(model)]
    return with_ends(model, "x_embedder", units, ("norm_out", "proj_out"))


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


CLIP = Network(_clip_units, _clip_arguments, sees_picture=False)
AUTOENCODER = Network(_vae_units, _vae_arguments)
NETWORKS = {
    "CLIPTextModel": CLIP,
    "AutoencoderKL": AUTOENCODER,
    "AutoencoderTiny": Network(_vae_units, _tiny_vae_arguments),
}
