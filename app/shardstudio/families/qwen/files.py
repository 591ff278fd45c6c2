"""Qwen-Image's transformer, text encoder and ControlNets. Single files have the usual names."""

from shardstudio.models import qwen_text
from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import Config, Shapes, block_count, denoiser_prefix, denoiser_shapes

EDIT_2511_MARK = "__index_timestep_zero__"  # an empty tensor, which ComfyUI's file of it has
_RELEASES = "bf16, int8, fp8 or GGUF"
_BLOCKS = Blocks((("transformer_blocks", "transformer_blocks"),))


def has_blocks(names: Shapes) -> bool:
    return {"txt_norm.weight", "transformer_blocks.0.img_mod.1.weight"} <= names.keys()


def _config(names: Shapes) -> Config:
    (head,) = names["transformer_blocks.0.attn.norm_q.weight"]
    width, channels = names["img_in.weight"]
    return {
        "in_channels": channels,
        "num_layers": block_count(names, "transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": names["txt_in.weight"][1],
    }


def _find_transformer(shapes: Shapes) -> Found:
    if has_blocks(names := denoiser_shapes(shapes)):
        yield denoiser_prefix(shapes), {**_config(names), "zero_cond_t": EDIT_2511_MARK in names}


def _find_controlnet(shapes: Shapes) -> Found:
    names = denoiser_shapes(shapes)
    if has_blocks(names) and "controlnet_blocks.0.weight" in names:
        extra = names["controlnet_x_embedder.weight"][1] - names["img_in.weight"][1]
        yield denoiser_prefix(shapes), {**_config(names), "extra_condition_channels": extra}


TRANSFORMER = NetworkClass(
    "QwenImageTransformer2DModel", _find_transformer, quantised_releases=_RELEASES, blocks=_BLOCKS
)
TEXT_ENCODERS = (
    qwen_text.with_vision("Qwen2_5_VLModel", "qwen2vl"),
    qwen_text.language_model("Qwen2_5_VLTextModel", "qwen2vl"),
    NetworkClass("Qwen2_5_VLForConditionalGeneration"),
)
CONTROLNET = NetworkClass(
    "QwenImageControlNetModel", _find_controlnet, quantised_releases=_RELEASES, blocks=_BLOCKS
)
