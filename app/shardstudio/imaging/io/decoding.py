"""Gives a file's pixels upright and in 8 bits, where Pillow alone would misread them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from shardstudio.imaging.io import icc
from shardstudio.imaging.io.formats import Unreadable, unsupported

_KEY_SCALES = {"L;2": 85, "L;4": 17}  # Pillow scales such pixels, but not their transparent value
_DEEP_COLOUR = "RGB;16B", "RGBA;16B"


def decoded(
    image: Image.Image, path: Path | None, gamma: float | None = None
) -> tuple[Image.Image, float | None]:
    """A transparent value becomes alpha. Also returns the gamma that the pixels then have.

    Deep ones get sRGB's curve, since 8 bits of linear light would show bands in the shadows.
    """
    tiles = getattr(image, "tile", None)
    layout = tiles[0].args if tiles and image.format == "PNG" else ""
    tags = getattr(image, "tag_v2", {})
    upright = ImageOps.exif_transpose(image)
    key = upright.info.get("transparency")
    if upright.mode.startswith(("I", "F")):
        return _eight_bit(_deep_gray(upright, tags), key, gamma), None
    if path and layout in _DEEP_COLOUR and (gamma or key):
        values = np.asarray(upright).astype(np.uint16) << 8 | _low_bytes(path, layout)
        return _eight_bit(values, key, gamma), None
    if layout in _KEY_SCALES and isinstance(key, int):
        upright.info["transparency"] = key * _KEY_SCALES[layout]
    if isinstance(key, str):  # a text chunk of that name
        del upright.info["transparency"]
    return upright.convert("RGBA") if upright.has_transparency_data else upright, gamma


def _deep_gray(image: Image.Image, tags: dict[int, object]) -> np.ndarray:
    """From 0 to 65535. Pillow would clip them where they need scaling."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    white = 4095 if tags.get(TiffImagePlugin.BITSPERSAMPLE) == (12,) else 65535
    if image.mode == "F":
        white = 1 if values.max() <= 1 else max(255, values.max())
    elif values.min() < 0 or values.max() > white:
        raise Unreadable(unsupported("gray with negative or 32-bit values"))
    deep = (values * (65535 / white)).round().clip(0, 65535).astype(np.uint16)
    is_white_zero = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    return (65535 - deep if is_white_zero else deep)[..., None]


def _low_bytes(path: Path, layout: str) -> np.ndarray:
    """Pillow keeps the high byte of each value. Told the other byte order, it keeps the low."""
    with Image.open(path, formats=["PNG"]) as again:
        again.tile = [tile._replace(args=layout.replace("16B", "16L")) for tile in again.tile]
        return np.asarray(ImageOps.exif_transpose(again))


def _eight_bit(values: np.ndarray, key: object, gamma: float | None) -> Image.Image:
    """``values`` has one, three or four channels of 16 bits."""
    levels = np.linspace(0, 1, 2**16)
    table = icc.srgb_encoded(levels**gamma) if gamma else levels
    colours = (table * 255).round().astype(np.uint8)[values[..., :3]]
    image = Image.fromarray(colours[..., 0] if values.shape[2] == 1 else colours)
    if values.shape[2] == 4:
        alpha = (values[..., 3] >> 8).astype(np.uint8)
    elif isinstance(key, int | tuple):
        alpha = (values != key).any(axis=2).astype(np.uint8) * 255
    else:
        return image
    return Image.merge("RGBA", (*image.convert("RGB").split(), Image.fromarray(alpha)))
