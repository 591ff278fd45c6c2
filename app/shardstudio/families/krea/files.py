"""Krea 2's transformer, as single files hold it."""

import re

from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import (
    Shapes,
    block_count,
    denoiser_prefix,
    denoiser_shapes,
    shape_of,
)

_ROOT = {
    "img_in": "first",
    "time_embed.linear_1": "tmlp.0",
    "time_embed.linear_2": "tmlp.2",
    "time_mod_proj": "tproj.1",
    "txt_in.norm": "txtmlp.0",
    "txt_in.linear_1": "txtmlp.1",
    "txt_in.linear_2": "txtmlp.3",
    "text_fusion.projector": "txtfusion.projector",
    "final_layer": "last.modulation.lin",
    "final_layer.norm": "last.norm",
    "final_layer.linear": "last.linear",
}
_IN_BLOCK = {
    "": "mod.lin",
    "norm1": "prenorm",
    "norm2": "postnorm",
    **{f"attn.to_{n}": f"attn.w{n}" for n in "qkv"},
    **{f"attn.norm_{n}": f"attn.qknorm.{n}norm" for n in "qk"},
    "attn.to_gate": "attn.gate",
    "attn.to_out.0": "attn.wo",
    **{f"ff.{n}": f"mlp.{n}" for n in ("gate", "up", "down")},
}


def _original(path: str, layout: Shapes | None = None) -> str | None:
    if not (found := re.fullmatch(r"(.*blocks\.\d+)\.?(.*)", path)):
        return _ROOT.get(path)
    block = found[1].replace("transformer_blocks", "blocks").replace("text_fusion", "txtfusion")
    return f"{block}.{_IN_BLOCK[found[2]]}"


def is_transformer(names: Shapes) -> bool:
    return bool({"txtfusion.projector.weight", "text_fusion.projector.weight"} & names.keys())


def _find(shapes: Shapes) -> Found:
    if not is_transformer(names := denoiser_shapes(shapes)):
        return

    def shape(path: str) -> tuple[int, ...]:
        return shape_of(names, _original(path) or path, path)

    width, channels = shape("img_in")
    (head,) = shape("transformer_blocks.0.attn.norm_q")
    config = {
        "in_channels": channels,
        "num_layers": block_count(names, "blocks") or block_count(names, "transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "num_key_value_heads": shape("transformer_blocks.0.attn.to_k")[0] // head,
        "intermediate_size": shape("transformer_blocks.0.ff.up")[0],
        "text_hidden_dim": shape("txt_in.linear_1")[1],
    }
    yield denoiser_prefix(shapes), config


TRANSFORMER = NetworkClass(
    "Krea2Transformer2DModel",
    _find,
    (_original,),
    quantised_releases="bf16, int8, fp8 or GGUF",
    blocks=Blocks((("transformer_blocks", "blocks"),)),
)
