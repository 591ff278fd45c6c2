"""Reads the names and shapes of a file's tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

Config = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]  # of a file's tensors, by name

DENOISER_PREFIX = "model.diffusion_model."  # the usual one in a single file
_PREFIXES = (
    *(DENOISER_PREFIX, "diffusion_model.", "model.", "transformer.", "unet."),
    *("controlnet.", "control_model."),
)
# Of a denoiser.
FIRST_LAYERS = (
    "img_in",
    "x_embedder",
    "all_x_embedder.2-1",
    "first",
    "input_blocks.0.0",
    "conv_in",
)


def denoiser_prefix(shapes: Shapes) -> str:
    for prefix in _PREFIXES:
        if any(f"{prefix}{layer}.weight" in shapes for layer in FIRST_LAYERS):
            return prefix
    return DENOISER_PREFIX if any(key.startswith(DENOISER_PREFIX) for key in shapes) else ""


def denoiser_shapes(shapes: Shapes) -> Shapes:
    prefix = denoiser_prefix(shapes)
    return {key.removeprefix(prefix): shape for key, shape in shapes.items()}


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {key[len(prefix) :]: shape for key, shape in shapes.items() if key.startswith(prefix)}


def with_layer(layer: str, shapes: Shapes) -> Iterator[tuple[str, Shapes]]:
    """Each network in a file that has a layer of this pattern: its prefix, and its own shapes."""
    pattern = re.compile(rf"((?:.*?\.)??)(?:{layer})\.weight")
    for key in shapes:
        if found := pattern.fullmatch(key):
            yield found[1], under(found[1], shapes)


def shape_of(shapes: Shapes, *layers: str) -> tuple[int, ...]:
    """Of the weight of a layer that has several names. Raises KeyError if there is none."""
    keys = [f"{layer}.{end}" for layer in layers for end in ("weight", "scale")]
    return shapes[next((key for key in keys if key in shapes), keys[0])]


def block_count(shapes: Shapes, blocks: str) -> int:
    return len({key.partition(".")[0] for key in under(f"{blocks}.", shapes)})
