"""SDXL's UNet and CLIP-G, as single files hold them."""

import itertools
import re

from shardstudio.models import clip
from shardstudio.models.network import Found, NetworkClass
from shardstudio.models.shapes import Shapes, denoiser_prefix, denoiser_shapes, shape_of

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
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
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


def _find_unet(shapes: Shapes) -> Found:
    if is_unet(names := denoiser_shapes(shapes)):
        channels = shape_of(names, "input_blocks.0.0", "conv_in")[1]
        yield denoiser_prefix(shapes), {"in_channels": channels}


def _find_clip_g(shapes: Shapes) -> Found:
    for prefix, config, projection in clip.encoders_in(shapes):
        # A lone CLIP of an unusual width may be either encoder.
        may_be_either = not prefix and config["hidden_size"] != clip.L_WIDTH
        if projection and (may_be_either or clip.is_clip_g(prefix, config)):
            yield prefix, {**config, "projection_dim": projection}


UNET = NetworkClass("UNet2DConditionModel", _find_unet, (_original,))
CLIP_G = NetworkClass(
    "CLIPTextModelWithProjection",
    _find_clip_g,
    (clip.open_clip,),
    lora_prefixes=("clip_g_", "text_encoders_clip_g_transformer_"),
    settings=clip.settings,
)
