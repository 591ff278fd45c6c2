"""The VAEs that several families use, as the original code and diffusers store them."""

import itertools
import re

from shardstudio.models.network import Found, NetworkClass
from shardstudio.models.shapes import Config, Shapes, block_count, with_layer

FIRST_RESNET = r"encoder\.(?:down\.0\.block|down_blocks\.0\.resnets)\.0\.conv1"
LOOKALIKE = r"sd.?3|stable.?diffusion.?3"  # the name of a file with the shapes of Flux's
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


def original(path: str, layout: Shapes) -> str:
    """It numbers the decoder's levels from the finest, which runs last."""
    levels = next(
        n
        for n in itertools.count()
        if f"decoder.up_blocks.{n}.resnets.0.conv1.weight" not in layout
    )
    path = re.sub(r"up_blocks\.(\d+)", lambda found: f"up.{levels - 1 - int(found[1])}", path)
    return _replaced(path, _ORIGINAL)


def early_diffusers(path: str, layout: Shapes) -> str:
    return _replaced(path, _EARLY)


def _replaced(path: str, table: dict[str, str]) -> str:
    for new, old in table.items():
        path = path.replace(new, old)
    return path


def scale_of(config: Config) -> int:
    """The pixels along one side of a latent."""
    keys = "block_out_channels", "decoder_block_out_channels", "dim_mult"
    levels = next(filter(None, map(config.get, keys)), None)
    return 2 ** (len(levels) - 1) if levels else 8


def config_of(names: Shapes) -> Config:
    is_original = "encoder.down.0.block.0.conv1.weight" in names
    levels, resnets = ("down", "block") if is_original else ("down_blocks", "resnets")
    count = block_count(names, f"encoder.{levels}")
    widths = [names[f"encoder.{levels}.{n}.{resnets}.0.conv1.weight"][0] for n in range(count)]
    return {
        "latent_channels": names["decoder.conv_in.weight"][1],
        "block_out_channels": widths,
        "layers_per_block": block_count(names, f"encoder.{levels}.0.{resnets}"),
        "down_block_types": ["DownEncoderBlock2D"] * count,
        "up_block_types": ["UpDecoderBlock2D"] * count,
        "use_quant_conv": bool(names.keys() & {"quant_conv.weight", "encoder.quant_conv.weight"}),
        "use_post_quant_conv": any(key.endswith("post_quant_conv.weight") for key in names),
        "force_upcast": True,  # it may be the stock SDXL one, which overflows float16
    }


def _find(shapes: Shapes) -> Found:
    """One that keeps statistics of its latents, or has Wan's norms, is of another class."""
    for prefix, names in with_layer(FIRST_RESNET, shapes):
        if not names.keys() & {"bn.running_mean", "encoder.norm_out.gamma"}:
            yield prefix, config_of(names)


def _find_tiny(shapes: Shapes) -> Found:
    for prefix, names in with_layer(r"encoder\.layers\.1\.conv\.4", shapes):
        yield prefix, {"latent_channels": names["decoder.layers.0.weight"][1]}


VAES = (
    NetworkClass("AutoencoderKL", _find, (original, early_diffusers)),
    # It must not take a full VAE's scale.
    NetworkClass("AutoencoderTiny", _find_tiny, settings=lambda template, told: told),
)
