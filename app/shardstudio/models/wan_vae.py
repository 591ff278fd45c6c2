"""The VAEs of Qwen-Image and Qwen-Image-2.1, which have Wan's design and its names in files."""

import functools
import re

from shardstudio.models.network import Found, NetworkClass
from shardstudio.models.shapes import Config, Shapes, with_layer

LOOKALIKE = r"(?<![a-z])wan"  # the name of a file with the same shapes, which decodes videos
_LAYERS = {
    "quant_conv": "conv1",
    "post_quant_conv": "conv2",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
}
_IN_RESNET = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
}
_IN_LEVEL = re.compile(r"(down|up)_blocks\.(\d+)\.(?:resnets\.(\d+)|\w+sampler(?:s\.0)?)(?=\.)")
_NESTED = re.compile(r"encoder\.down\w+\.0\.(?:downsamples|resnets)\.")


def _original(is_nested: bool, path: str, layout: Shapes) -> str:
    """Wan 2.1 numbers all of a half's layers in one list. Wan 2.2 has a list for each level."""
    holder, _, layer = path.rpartition(".")
    if holder and layer in _IN_RESNET:
        path = f"{holder}.{_IN_RESNET[layer]}"
    if found := _IN_LEVEL.search(path):
        way, level = found[1], int(found[2])
        resnets = _resnet_count(layout, path[: found.end(2)])
        index = int(found[3] or resnets)
        place = f"{level}.{way}samples.{index}" if is_nested else level * (resnets + 1) + index
        return path.replace(found[0], f"{way}samples.{place}")
    for new, old in _LAYERS.items():
        path = re.sub(rf"\b{re.escape(new)}\b", old, path)
    return path.replace("down_blocks", "downsamples")


def _resnet_count(layout: Shapes, level: str) -> int:
    return next(n for n in range(len(layout)) if f"{level}.resnets.{n}.conv1.weight" not in layout)


def _find(is_nested: bool, colours: int, shapes: Shapes) -> Found:
    """The settings that no shape tells, such as its latents' statistics, are the base's."""
    for prefix, names in with_layer(r"encoder\.(?:conv1|conv_in)", shapes):
        first = names.get("encoder.conv1.weight") or names["encoder.conv_in.weight"]
        has_gains = any(key.endswith(".gamma") for key in names)
        nested = any(map(_NESTED.match, names))
        if has_gains and nested == is_nested and first[1] == colours:
            yield prefix, _config(names, first[0])


def _config(names: Shapes, width: int) -> Config:
    latents = names.get("decoder.conv1.weight") or names["decoder.conv_in.weight"]
    return {"base_dim": width, "z_dim": latents[1]}


def network(name: str, *, is_nested: bool, colours: int) -> NetworkClass:
    find = functools.partial(_find, is_nested, colours)
    return NetworkClass(name, find, (functools.partial(_original, is_nested),))


QWEN_IMAGE = network("AutoencoderKLQwenImage", is_nested=False, colours=3)
