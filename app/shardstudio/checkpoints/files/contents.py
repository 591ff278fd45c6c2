"""The networks that a single file holds, told from its tensors' names and shapes."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardstudio.families import FAMILIES
from shardstudio.families.flux.family import transformer_config
from shardstudio.models.family import (
    DENOISER_PREFIX,
    Config,
    Shapes,
    block_count,
    denoiser_prefix,
    denoiser_shapes,
    shape_of,
    under,
)

_CLIP_L_WIDTH, _CLIP_G_WIDTH = 768, 1280


@dataclass(frozen=True)
class Held:
    component: str
    class_name: str
    prefix: str
    config: Config  # what its shapes tell


def networks_in(shapes: Shapes) -> list[Held]:
    """A lone CLIP of an unusual width is listed as both encoders."""
    held = list(_denoisers(shapes))
    for mark, recognise in _MARKS:
        for key in shapes:
            if found := mark.fullmatch(key):
                held += recognise(found[1], under(found[1], shapes))
    return held


def is_lone(held: Sequence[Held], shapes: Shapes) -> bool:
    """Whether the file is one network, and not the checkpoint of a denoiser that is not known."""
    if any(network.component == "controlnet" for network in held):
        return True
    has_denoiser = any(key.startswith(DENOISER_PREFIX) for key in shapes)
    return len({network.prefix for network in held}) == 1 and not has_denoiser


def _denoisers(shapes: Shapes) -> Iterator[Held]:
    names, prefix = denoiser_shapes(shapes), denoiser_prefix(shapes)
    if "controlnet_blocks.0.weight" in names:
        yield Held("controlnet", "FluxControlNetModel", prefix, _controlnet_config(names))
        return
    for family in FAMILIES:
        if family.kinds_of_file(shapes):
            (class_name,) = family.networks[family.denoiser]
            yield Held(family.denoiser, class_name, prefix, family.denoiser_in_file(shapes))


def _controlnet_config(names: Shapes) -> Config:
    config: dict[str, Any] = dict(transformer_config(names))
    del config["out_channels"]
    hint = names.get("input_hint_block.0.weight") or names.get("input_hint_block.conv_in.weight")
    modes = names.get("controlnet_mode_embedder.weight")
    return config | {
        "patch_size": 2 if hint else 1,
        "conditioning_embedding_channels": config["in_channels"] // 4 if hint else None,
        "num_mode": modes[0] if modes else None,
    }


def _clips(prefix: str, config: Config, projection: int | None) -> Iterator[Held]:
    is_g = config["hidden_size"] == _CLIP_G_WIDTH or re.search(r"clip_g|embedders\.1", prefix)
    if not is_g:
        yield Held("text_encoder", "CLIPTextModel", prefix, config)
    if projection and (is_g or not (prefix or config["hidden_size"] == _CLIP_L_WIDTH)):
        config = {**config, "projection_dim": projection}
        yield Held("text_encoder_2", "CLIPTextModelWithProjection", prefix, config)


def _clip(prefix: str, names: Shapes) -> Iterator[Held]:
    projection = _projection_width(names)
    names = under("text_model.", names) or names
    vocabulary, width = names["embeddings.token_embedding.weight"]
    config = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": names["encoder.layers.0.mlp.fc1.weight"][0],
        "num_hidden_layers": block_count(names, "encoder.layers"),
        "max_position_embeddings": names["embeddings.position_embedding.weight"][0],
    }
    return _clips(prefix, config, projection)


def _open_clip(prefix: str, names: Shapes) -> Iterator[Held]:
    vocabulary, width = names["token_embedding.weight"]
    config = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": names["transformer.resblocks.0.mlp.c_fc.weight"][0],
        "num_hidden_layers": block_count(names, "transformer.resblocks"),
        "max_position_embeddings": names["positional_embedding"][0],
    }
    return _clips(prefix, config, _projection_width(names) or width)


def _projection_width(names: Shapes) -> int | None:
    shape = names.get("text_projection.weight") or names.get("text_projection", ())[::-1]
    return shape[0] if shape else None


def _t5(prefix: str, names: Shapes) -> Iterator[Held]:
    shape = functools.partial(shape_of, names)
    first = "encoder.block.0.layer"
    vocabulary, width = shape("shared", "encoder.embed_tokens", "token_embd")
    buckets, heads = shape(
        f"{first}.0.SelfAttention.relative_attention_bias", "enc.blk.0.attn_rel_b"
    )
    config = {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": shape(f"{first}.0.SelfAttention.q", "enc.blk.0.attn_q")[0] // heads,
        "d_ff": shape(f"{first}.1.DenseReluDense.wo", "enc.blk.0.ffn_down")[1],
        "num_heads": heads,
        "num_layers": block_count(names, "encoder.block") or block_count(names, "enc.blk"),
        "relative_attention_num_buckets": buckets,
    }
    yield Held("text_encoder_2", "T5EncoderModel", prefix, config)


def _qwen3(prefix: str, names: Shapes) -> Iterator[Held]:
    names = under("model.", names) or names
    vocabulary, width = names["embed_tokens.weight"]
    (head,) = names["layers.0.self_attn.q_norm.weight"]
    config = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "head_dim": head,
        "intermediate_size": names["layers.0.mlp.up_proj.weight"][0],
        "num_attention_heads": names["layers.0.self_attn.q_proj.weight"][0] // head,
        "num_key_value_heads": names["layers.0.self_attn.k_proj.weight"][0] // head,
        "num_hidden_layers": block_count(names, "layers"),
    }
    yield Held("text_encoder", "Qwen3Model", prefix, config)


def _vae(prefix: str, names: Shapes) -> Iterator[Held]:
    is_original = "encoder.down.0.block.0.conv1.weight" in names
    levels, resnets = ("down", "block") if is_original else ("down_blocks", "resnets")
    count = block_count(names, f"encoder.{levels}")
    widths = [names[f"encoder.{levels}.{n}.{resnets}.0.conv1.weight"][0] for n in range(count)]
    config = {
        "latent_channels": names["decoder.conv_in.weight"][1],
        "block_out_channels": widths,
        "layers_per_block": block_count(names, f"encoder.{levels}.0.{resnets}"),
        "down_block_types": ["DownEncoderBlock2D"] * count,
        "up_block_types": ["UpDecoderBlock2D"] * count,
        "use_quant_conv": bool(names.keys() & {"quant_conv.weight", "encoder.quant_conv.weight"}),
        "use_post_quant_conv": any(key.endswith("post_quant_conv.weight") for key in names),
        "force_upcast": True,  # it may be the stock SDXL one, which overflows float16
    }
    class_name = "AutoencoderKLFlux2" if "bn.running_mean" in names else "AutoencoderKL"
    # The original code numbers the decoder's levels from the finest, and diffusers in turn.
    ups = [
        f"up.{n}.block" if is_original else f"up_blocks.{count - 1 - n}.resnets"
        for n in range(count)
    ]
    decoder_widths = [names[f"decoder.{up}.0.conv1.weight"][0] for up in ups]
    if class_name == "AutoencoderKLFlux2" and decoder_widths != widths:
        config["decoder_block_out_channels"] = decoder_widths
    yield Held("vae", class_name, prefix, config)


def _tiny_vae(prefix: str, names: Shapes) -> Iterator[Held]:
    config = {"latent_channels": names["decoder.layers.0.weight"][1]}
    yield Held("vae", "AutoencoderTiny", prefix, config)


# A tensor that only one kind of network has. The group is the network's prefix in the file.
_MARKS: list[tuple[re.Pattern[str], Callable[[str, Shapes], Iterator[Held]]]] = [
    (re.compile(rf"((?:.*?\.)??){mark}\.weight"), recognise)
    for mark, recognise in (
        (r"(?:text_model\.)?embeddings\.token_embedding", _clip),
        (r"ln_final", _open_clip),
        (r"(?:encoder\.block\.0\.layer\.0\.SelfAttention\.q|enc\.blk\.0\.attn_q)", _t5),
        (r"(?:model\.)?layers\.0\.self_attn\.q_norm", _qwen3),
        (r"encoder\.(?:down\.0\.block|down_blocks\.0\.resnets)\.0\.conv1", _vae),
        (r"encoder\.layers\.1\.conv\.4", _tiny_vae),
    )
]
