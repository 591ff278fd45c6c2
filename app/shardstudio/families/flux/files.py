"""FLUX.1's transformer, its ControlNets and T5, as single files hold them."""

import functools
import re
from typing import Any

from shardstudio.errors import ModelError
from shardstudio.models import bfl
from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import (
    Config,
    Shapes,
    block_count,
    denoiser_prefix,
    denoiser_shapes,
    shape_of,
    with_layer,
)

_GUIDANCE = {"guidance_in.in_layer.weight", "time_text_embed.guidance_embedder.linear_1.weight"}
_POOLED = ("vector_in.in_layer", "time_text_embed.text_embedder.linear_1")  # FLUX.2 has none
_SINGLE_BLOCKS = ("single_blocks.", "single_transformer_blocks.")
_XLABS = {
    "img_attn.qkv": "qkv_lora1",
    "txt_attn.qkv": "qkv_lora2",
    "img_attn.proj": "proj_lora1",
    "txt_attn.proj": "proj_lora2",
    "linear1": "qkv_lora",
    "linear2": "proj_lora",
}
_T5_GGUF = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    **{f"0.SelfAttention.{n}": f"attn_{n}" for n in "qkvo"},
    "0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "0.layer_norm": "attn_norm",
    "1.DenseReluDense.wi_0": "ffn_gate",
    "1.DenseReluDense.wi_1": "ffn_up",
    "1.DenseReluDense.wo": "ffn_down",
    "1.layer_norm": "ffn_norm",
}


def is_transformer(names: Shapes) -> bool:
    has_pooled = any(f"{layer}.weight" in names for layer in _POOLED)
    return has_pooled and any(key.startswith(_SINGLE_BLOCKS) for key in names)


def has_guidance(names: Shapes) -> bool:
    return bool(_GUIDANCE & names.keys())


def takes_mask(transformer: Config) -> bool:
    """Fill does. The Canny and Depth editions take exactly twice what they give."""
    inputs = transformer.get("in_channels", 64)
    return inputs > 2 * (transformer.get("out_channels") or inputs)


def refuse_control_editions(transformer: Config) -> None:
    inputs = transformer.get("in_channels", 64)
    if inputs == 2 * (transformer.get("out_channels") or inputs):
        raise ModelError(
            "The model is the Canny or Depth edition of Flux, which is not supported. Use a plain "
            "Flux model with a ControlNet."
        )


def transformer_config(names: Shapes) -> Config:
    """Also of a ControlNet."""
    width, inputs = shape_of(names, "img_in", "x_embedder")
    (head,) = shape_of(
        names, "double_blocks.0.img_attn.norm.query_norm", "transformer_blocks.0.attn.norm_q"
    )
    last = names.get("final_layer.linear.weight") or names.get("proj_out.weight", (inputs,))
    return {
        **bfl.transformer_config(names),
        "in_channels": inputs,
        "out_channels": None if last[0] == inputs else last[0],
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "pooled_projection_dim": shape_of(names, *_POOLED)[1],
        "guidance_embeds": has_guidance(names),
    }


def _find_transformer(shapes: Shapes) -> Found:
    if is_transformer(names := denoiser_shapes(shapes)):
        refuse_control_editions(config := transformer_config(names))
        yield denoiser_prefix(shapes), config


def _find_controlnet(shapes: Shapes) -> Found:
    names = denoiser_shapes(shapes)
    if "controlnet_blocks.0.weight" not in names or "txt_norm.weight" in names:  # Qwen-Image's
        return
    config: dict[str, Any] = dict(transformer_config(names))
    del config["out_channels"]
    hint = names.get("input_hint_block.0.weight") or names.get("input_hint_block.conv_in.weight")
    modes = names.get("controlnet_mode_embedder.weight")
    config["patch_size"] = 2 if hint else 1
    config["conditioning_embedding_channels"] = config["in_channels"] // 4 if hint else None
    config["num_mode"] = modes[0] if modes else None
    yield denoiser_prefix(shapes), config


def _find_t5(shapes: Shapes) -> Found:
    first = "encoder.block.0.layer"
    queries = f"{first}.0.SelfAttention.q", "enc.blk.0.attn_q"
    for prefix, names in with_layer("|".join(map(re.escape, queries)), shapes):
        shape = functools.partial(shape_of, names)
        vocabulary, width = shape("shared", "encoder.embed_tokens", "token_embd")
        buckets, heads = shape(
            f"{first}.0.SelfAttention.relative_attention_bias", "enc.blk.0.attn_rel_b"
        )
        config = {
            "vocab_size": vocabulary,
            "d_model": width,
            "d_kv": shape(*queries)[0] // heads,
            "d_ff": shape(f"{first}.1.DenseReluDense.wo", "enc.blk.0.ffn_down")[1],
            "num_heads": heads,
            "num_layers": block_count(names, "encoder.block") or block_count(names, "enc.blk"),
            "relative_attention_num_buckets": buckets,
        }
        yield prefix, config


def _xlabs_lora(path: str, layout: Shapes) -> str | None:
    """Its LoRAs lie in attention processors, which leave a single block's MLP alone."""
    *block, layer = (bfl.original(path, layout) or "").split(".", 2)
    if layer not in _XLABS or path.endswith("proj_mlp"):
        return None
    return ".".join([*block, "processor", _XLABS[layer]])


def _tied_embedding(path: str, layout: Shapes) -> str | None:
    return "encoder.embed_tokens" if path == "shared" else None


def _t5_gguf(path: str, layout: Shapes) -> str | None:
    if found := re.fullmatch(r"encoder\.block\.(\d+)\.layer\.(.+)", path):
        return f"enc.blk.{found[1]}.{_T5_GGUF.get(found[2], found[2])}"
    return _T5_GGUF.get(path)


def _t5_mlp_sides(config: Config) -> tuple[int, int]:
    return config["d_model"], config["d_ff"]


TRANSFORMER = NetworkClass(
    "FluxTransformer2DModel",
    _find_transformer,
    (bfl.original, _xlabs_lora, bfl.onetrainer_lora),
    swapped_halves=bfl.SWAPPED,
    quantised_releases=bfl.RELEASES,
    blocks=bfl.BLOCKS,
)
CONTROLNET = NetworkClass(
    "FluxControlNetModel",
    _find_controlnet,
    (bfl.original,),
    quantised_releases=bfl.RELEASES,
    blocks=bfl.BLOCKS,
)
T5 = NetworkClass(
    "T5EncoderModel",
    _find_t5,
    (_tied_embedding, _t5_gguf),
    tied=(("encoder.embed_tokens", "shared"),),
    lora_prefixes=("lora_te3_", "t5_", "text_encoders_t5xxl_transformer_"),
    quantised_releases="fp16, int8, fp8 or GGUF",
    blocks=Blocks(
        (("encoder.block", "enc.blk"),),
        embeddings="relative_attention_bias|attn_rel_b",
        largest_matrix=_t5_mlp_sides,
    ),
)
