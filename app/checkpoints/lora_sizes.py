"""Where a LoRA's parameters will lie once it is loaded, told from its tensors' names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from app.checkpoints.headers import Shapes

ELSEWHERE = ""  # in the denoiser, but in none of its blocks

# Names are matched with dots for underscores, since trainers use either.
_DOWN = re.compile(r"lora\.A|\.down\.")
_MLP = re.compile(r"mlp|\.ff\.|linear1")
_MODULATION = re.compile(r"norm1?\.(context\.)?linear|mod(ulation)?\.lin")
_SPLIT_BY_ROW = re.compile(
    r"proj\.out|linear2|to\.out|to\.add\.out|attn\.proj|proj\.lora|net\.2|mlp\.2|norm|mod(ulation)?\.lin"
)


class LoraSize(NamedTuple):
    total: int = 0
    divisible: int = 0  # by the tensor strategy
    on_mlp: bool = False  # whose outputs are a block's largest tensors
    modulation: int = 0  # on the layers that may stay in host memory


LoraSizes = Mapping[str, LoraSize]  # by a text encoder's name, or by the path of a denoiser block


def lora_sizes(loras: Iterable[Shapes]) -> LoraSizes:
    sizes: dict[str, LoraSize] = defaultdict(LoraSize)
    for shapes in loras:
        for key, shape in shapes.items():
            name = key.replace("_", ".")
            block, down = _block(name), bool(_DOWN.search(name))
            count = math.prod(shape) * (_layers_fused(name) if down else 1)
            divides = "transformer_blocks" in block and down == bool(_SPLIT_BY_ROW.search(name))
            total, divisible, on_mlp, modulation = sizes[block]
            on_mlp |= bool(_MLP.search(name))
            modulation += count * bool("transformer_blocks" in block and _MODULATION.search(name))
            sizes[block] = LoraSize(total + count, divisible + count * divides, on_mlp, modulation)
    return dict(sizes)


def _layers_fused(name: str) -> int:
    """The original Flux has one layer where diffusers has several, and each gets a copy."""
    if "to.qkv" in name:  # klein's, which diffusers keeps as one
        return 1
    return 4 if "linear1" in name else 3 if "qkv" in name else 1


def _block(name: str) -> str:
    if name.startswith(("lora.te", "text.encoder")):
        return (
            "text_encoder_2" if re.match(r"lora\.te[23]|text\.encoder\.2", name) else "text_encoder"
        )
    if found := re.search(r"(down|up)\.blocks\.(\d+)\.(?:attentions|resnets)\.(\d+)", name):
        return "{}_blocks.{}.resnets.{}".format(*found.groups())
    if found := re.search(r"input\.blocks\.([1-9])\.", name):
        level, layer = divmod(int(found[1]) - 1, 3)  # the third of a level is its downsampler
        return f"down_blocks.{level}.resnets.{min(layer, 1)}"
    if found := re.search(r"output\.blocks\.(\d+)", name):
        return "up_blocks.{}.resnets.{}".format(*divmod(int(found[1]), 3))
    if re.search(r"(mid|middle)\.block", name):
        return "mid_block.resnets.0"
    if found := re.search(r"single\.(?:transformer\.)?blocks\.(\d+)", name):
        return f"single_transformer_blocks.{found[1]}"
    if found := re.search(r"(?:double|transformer)\.blocks\.(\d+)", name):
        return f"transformer_blocks.{found[1]}"
    return ELSEWHERE
