"""The VAEs, as the original latent diffusion code and early diffusers name their layers."""

import itertools
import re

from shardstudio.models.family import Shapes

_ORIGINAL = {
    "conv_norm_out": "norm_out",
    "mid_block.attentions.0": "mid.attn_1",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    ".to_": ".",
    "down_blocks": "down",
    "resnets": "block",
    "samplers.0": "sample",
    "conv_shortcut": "nin_shortcut",
}
_EARLY = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_FLUX2 = {"quant_conv": "encoder.quant_conv", "post_quant_conv": "decoder.post_quant_conv"}


def original(path: str, layout: Shapes) -> str:
    """It numbers the decoder's levels from the finest, which runs last."""
    levels = next(
        n
        for n in itertools.count()
        if f"decoder.up_blocks.{n}.resnets.0.conv1.weight" not in layout
    )
    path = re.sub(r"up_blocks\.(\d+)", lambda found: f"up.{levels - 1 - int(found[1])}", path)
    return _replaced(path, _ORIGINAL)


def original_flux2(path: str, layout: Shapes) -> str | None:
    return _FLUX2.get(path)


def early_diffusers(path: str, layout: Shapes) -> str:
    return _replaced(path, _EARLY)


def _replaced(path: str, table: dict[str, str]) -> str:
    for new, old in table.items():
        path = path.replace(new, old)
    return path
