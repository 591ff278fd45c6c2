"""Qwen-Image-2.1's transformer and its VAE, as single files hold them."""

import re

from shardstudio.models import wan_vae
from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import Shapes, block_count, denoiser_prefix, denoiser_shapes


def is_transformer(names: Shapes) -> bool:
    return "txt_in.text_norm.weight" in names


def _find(shapes: Shapes) -> Found:
    if not is_transformer(names := denoiser_shapes(shapes)):
        return
    width, channels = names["img_in.weight"]
    (head,) = names["transformer_blocks.0.attn.norm_q.weight"]
    config = {
        "in_channels": channels,
        "num_layers": block_count(names, "transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "context_in_dim": names["txt_in.in_layer.weight"][1],
    }
    yield denoiser_prefix(shapes), config


def _comfy(path: str, layout: Shapes) -> str:
    return re.sub(r"img_mlp\.(gate_layer|proj)$", "img_mlp.gate_up", path)


TRANSFORMER = NetworkClass(
    "QwenImage21Transformer2DModel",
    _find,
    (_comfy,),
    quantised_releases="bf16, int8, fp8 or GGUF",
    blocks=Blocks((("transformer_blocks", "transformer_blocks"),)),
)
VAE = wan_vae.network("AutoencoderKLQwenImage21", is_nested=True, colours=4)
