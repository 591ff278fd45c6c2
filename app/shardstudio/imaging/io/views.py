"""Copies of pictures for a screen. Each function may read a photo, and returns little."""

import io
from pathlib import Path

from PIL import Image

from shardstudio.imaging.control.maps import Size, scaled_size
from shardstudio.imaging.io import icc
from shardstudio.imaging.io.reading import read_picture

_THUMBNAIL_SIDE = 256
SCREEN_SIDE = 2048


def screen_copy(path: Path, target: Path, role: str = "image") -> Size:
    """Writes a WebP that is quick to show, and returns the upright picture's own size."""
    image = read_picture(path, role).image()
    size, is_whole = image.size, max(image.size) <= SCREEN_SIDE
    image.thumbnail((SCREEN_SIDE, SCREEN_SIDE), Image.Resampling.LANCZOS)
    quality = 0 if is_whole else 92  # for a lossless one, it is the effort
    profile = image.info.get("icc_profile")
    image.save(target, "WEBP", lossless=is_whole, quality=quality, method=0, icc_profile=profile)
    return size


def full_copy(path: Path, target: Path) -> None:
    """As a job reads it, which a browser might not."""
    read_picture(path).image().save(target, "PNG", compress_level=1)


def is_plain_jpeg(path: Path) -> bool:
    """Browsers read such a file as we do, and it is far smaller than a copy."""
    with path.open("rb") as file:
        if file.read(2) != b"\xff\xd8":
            return False
    with Image.open(path) as image:
        # Pillow also turns a picture as its XMP says, and browsers do not.
        return image.mode == "RGB" and b"Orientation" not in image.info.get("xmp", b"")


def thumbnail(source: Path | Image.Image) -> bytes:
    """As WebP."""
    image = source if isinstance(source, Image.Image) else read_picture(source).image()
    size = scaled_size(image.size, min(1, _THUMBNAIL_SIDE / max(image.size)))
    data = io.BytesIO()
    small = icc.to_srgb(image.resize(size, reducing_gap=2), image.info.get("icc_profile"))
    small.save(data, "WEBP", quality=85, method=0)
    return data.getvalue()
