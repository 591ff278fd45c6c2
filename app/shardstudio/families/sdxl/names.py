"""SDXL's UNet, as Stability AI's code names its layers."""

import itertools
import re

from shardstudio.models.family import Shapes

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


def original(path: str, layout: Shapes) -> str | None:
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
