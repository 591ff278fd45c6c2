"""Small copies of pictures, for a screen. Each function may read a photo, and returns little."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from app.imaging.control import Size, fitted_region
from app.imaging.reading import read_mask, read_picture

_THUMBNAIL_SIDE = 256
_COMPARED_SIDE = 2048
_SHOWN_BY_BROWSERS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF")


def for_screen(image: Image.Image, longest: int = 1280) -> Image.Image:
    """A copy that is quick to show and large enough to paint on."""
    scale = min(longest / max(image.size), max(1, 512 // max(image.size)))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def upright_size(path: Path) -> Size:
    return read_picture(path).rgb.size


def screen_copy(path: Path) -> Image.Image:
    return for_screen(read_picture(path).flattened())


def screen_mask(path: Path, size: Size) -> Image.Image:
    """255 where to repaint."""
    mask = Image.fromarray(read_mask(path).astype(np.uint8) * 255)
    return mask.resize(size, Image.Resampling.NEAREST)


def convert_for_browsers(path: Path, target: Path) -> bool:
    """Whether the picture needed it, and is now in ``target`` as a PNG."""
    with Image.open(path) as file:
        if file.format in (*_SHOWN_BY_BROWSERS, "MPO"):
            return False
    read_picture(path).image().save(target, "PNG", compress_level=1)
    return True


def before_and_after(
    source: Path, result: Path, corner: tuple[int, int] | None
) -> tuple[Image.Image, Image.Image]:
    """``corner`` is where the source lies in the result. Without one, it is cropped to fill it."""
    after, original = read_picture(result).flattened(), read_picture(source).flattened()
    if corner is None:
        before = fitted_region(original, after.size, "crop")
    else:
        before = Image.new("RGB", after.size, "gray")
        before.paste(original, corner)
    return for_screen(before, _COMPARED_SIDE), for_screen(after, _COMPARED_SIDE)


def thumbnail(source: Path | Image.Image) -> bytes:
    """As WebP."""
    image = source if isinstance(source, Image.Image) else read_picture(source).image()
    scale = min(1, _THUMBNAIL_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    data = io.BytesIO()
    image.resize(size, reducing_gap=2).save(data, "WEBP", quality=85, method=0)
    return data.getvalue()
