"""SDXL's UNet, its ControlNets and CLIP-G, as single files hold them."""

import itertools
import re
from typing import Any

from shardstudio.models import clip
from shardstudio.models.network import Found, NetworkClass
from shardstudio.models.shapes import (
    Config,
    Shapes,
    block_count,
    denoiser_prefix,
    denoiser_shapes,
    shape_of,
)

_MARKS = (  # with the original names, and with diffusers'
    {"input_blocks.0.0.weight", "label_emb.0.0.weight"},
    {"conv_in.weight", "add_embedding.linear_1.weight"},
)
_ROOT = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    # A ControlNet's.
    "controlnet_cond_embedding.conv_in": "input_hint_block.0",
    **{f"controlnet_cond_embedding.blocks.{n}": f"input_hint_block.{2 * n + 2}" for n in range(6)},
    "controlnet_cond_embedding.conv_out": "input_hint_block.14",
    **{f"controlnet_down_blocks.{n}": f"zero_convs.{n}.0" for n in range(9)},
    "controlnet_mid_block": "middle_block_out.0",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_COPIED_SETTINGS = (
    "addition_embed_type",
    "addition_time_embed_dim",
    "attention_head_dim",
    "block_out_channels",
    "cross_attention_dim",
    "layers_per_block",
    "norm_num_groups",
    "projection_class_embeddings_input_dim",
    "use_linear_projection",
)
_IN_BLOCK = re.compile(r"(down|up|mid)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)")


def _original(path: str, layout: Shapes) -> str | None:
    """As Stability AI's code names a layer."""
    if not (found := _IN_BLOCK.fullmatch(path)):
        return _ROOT.get(path)
    side, level, kind, index, layer = found.groups()
    slot = int(kind == "attentions")
    if kind == "resnets":
        layer = _RESNET.get(layer, layer)
    if side == "mid":
        return f"middle_block.{2 * int(index) + slot}.{layer}"
    # The original numbers its blocks through. A level has one more than it has resnets going down.
    resnets = next(
        n for n in itertools.count() if f"down_blocks.0.resnets.{n}.conv1.weight" not in layout
    )
    first = int(level) * (resnets + 1)
    if kind == "downsamplers":
        return f"input_blocks.{first + resnets + 1}.0.op"
    if kind == "upsamplers":
        has_attention = f"up_blocks.{level}.attentions.0.norm.weight" in layout
        return f"output_blocks.{first + resnets}.{1 + has_attention}.conv"
    if side == "down":
        return f"input_blocks.{first + int(index) + 1}.{slot}.{layer}"
    return f"output_blocks.{first + int(index)}.{slot}.{layer}"


def is_unet(names: Shapes) -> bool:
    return any(marks <= names.keys() for marks in _MARKS)


def unet_config(names: Shapes) -> Config:
    return {"in_channels": shape_of(names, "input_blocks.0.0", "conv_in")[1]}


def _find_unet(shapes: Shapes) -> Found:
    if is_unet(names := denoiser_shapes(shapes)):
        yield denoiser_prefix(shapes), unet_config(names)


def _find_plain(shapes: Shapes) -> Found:
    names = denoiser_shapes(shapes)
    if _is_controlnet(names) and "task_embedding" not in names:
        yield denoiser_prefix(shapes), _controlnet_config(names)


def _find_union(shapes: Shapes) -> Found:
    names = denoiser_shapes(shapes)
    if _is_controlnet(names) and "task_embedding" in names:
        modes, width = names["task_embedding"]
        config = _controlnet_config(names)
        config |= {"num_control_type": modes, "num_trans_channel": width, "num_proj_channel": width}
        config["num_trans_layer"] = block_count(names, "transformer_layes")  # as its maker spelt it
        yield denoiser_prefix(shapes), config


def _is_controlnet(names: Shapes) -> bool:
    heads = {"zero_convs.0.0.weight", "controlnet_down_blocks.0.weight"}
    return is_unet(names) and bool(heads & names.keys())


def _controlnet_config(names: Shapes) -> dict[str, Any]:
    """Where it may differ from its UNet: smaller nets have less attention."""
    if block_total := block_count(names, "input_blocks"):
        count = 1 + sum(key.endswith(".0.op.weight") for key in names)
        paths = [f"input_blocks.{1 + n * block_total // count}.1" for n in range(count)]
        paths.append("middle_block.1")
    else:
        paths = [f"down_blocks.{n}.attentions.0" for n in range(block_count(names, "down_blocks"))]
        paths.append("mid_block.attentions.0")
    *levels, middle = (_depth(names, path) for path in paths)
    depths = [1 if depth is None else depth for depth in levels]
    layers = "conv_in", "blocks.1", "blocks.3", "blocks.5"
    hints = (f"controlnet_cond_embedding.{layer}" for layer in layers)
    widths = [shape_of(names, path, _ROOT[path]) for path in hints]
    config = {
        "down_block_types": [
            "DownBlock2D" if depth is None else "CrossAttnDownBlock2D" for depth in levels
        ],
        "transformer_layers_per_block": depths,
        "conditioning_channels": widths[0][1],
        "conditioning_embedding_out_channels": [shape[0] for shape in widths],
    }
    if middle is None:
        return config | {"mid_block_type": "UNetMidBlock2D"}
    # The middle block has the last level's depth, even if that level has no attention.
    return config | {"transformer_layers_per_block": [*depths[:-1], middle]}


def _depth(names: Shapes, attention: str) -> int | None:
    """None if it is not there. The small and mid nets have some with projections and no block."""
    if f"{attention}.proj_in.weight" not in names:
        return None
    return block_count(names, f"{attention}.transformer_blocks")


def controlnet_template(unet: Config) -> Config:
    """A ControlNet starts as a copy of the UNet's first half."""
    return {key: unet[key] for key in _COPIED_SETTINGS if key in unet}


def _find_clip_g(shapes: Shapes) -> Found:
    for prefix, config, projection in clip.encoders_in(shapes):
        # A lone CLIP of an unusual width may be either encoder.
        may_be_either = not prefix and config["hidden_size"] != clip.L_WIDTH
        if projection and (may_be_either or clip.is_clip_g(prefix, config)):
            yield prefix, {**config, "projection_dim": projection}


UNET = NetworkClass("UNet2DConditionModel", _find_unet, (_original,))
CONTROLNET = NetworkClass("ControlNetModel", _find_plain, (_original,))
UNION = NetworkClass("ControlNetUnionModel", _find_union, (_original,))
CLIP_G = NetworkClass(
    "CLIPTextModelWithProjection",
    _find_clip_g,
    (clip.open_clip,),
    lora_prefixes=("clip_g_", "text_encoders_clip_g_transformer_"),
    settings=clip.settings,
)
