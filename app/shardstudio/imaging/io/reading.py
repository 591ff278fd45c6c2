"""Opens pictures and masks however they were saved."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from shardstudio.errors import BadInput
from shardstudio.imaging.io import colour_tags, formats, icc
from shardstudio.imaging.io.decoding import decoded
from shardstudio.imaging.io.formats import Unreadable
from shardstudio.imaging.masks.mask_files import Mask, mask_of
from shardstudio.imaging.metadata.png_text import MOST_BYTES
from shardstudio.requests.options import PictureSource, picture_label

MAX_PIXELS = 100_000_000
MAX_SIDE = 250_000  # scaling takes memory for each row and column, too
_TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} megapixels. Reduce it first."
_FULL_RANGE = [min(255, max(0, round((level - 16) * 255 / 219))) for level in range(256)]


@dataclass(frozen=True)
class Picture:
    """Upright, with 8 bits a channel. ``rgb`` also has the colours that ``alpha`` hides."""

    rgb: Image.Image
    alpha: Image.Image | None = None
    icc_profile: bytes | None = None  # None is sRGB

    def flattened(self, background: str = "white") -> Image.Image:
        """As it looks on that background, in sRGB."""
        rgb = icc.to_srgb(self.rgb, self.icc_profile)
        if self.alpha is None:
            return rgb
        return Image.composite(rgb, Image.new("RGB", rgb.size, background), self.alpha)

    def image(self) -> Image.Image:
        """With its own values, its alpha and its profile."""
        image = (
            Image.merge("RGBA", (*self.rgb.split(), self.alpha)) if self.alpha else self.rgb.copy()
        )
        image.info = {"icc_profile": self.icc_profile} if self.icc_profile else {}
        return image


def read_picture(source: PictureSource, role: str = "image") -> Picture:
    """``role`` names the input in messages."""
    with _opened(source, role) as (image, path):
        profile = image.info.get("icc_profile") or None
        if profile and len(profile) > MOST_BYTES:  # the result could not be read again
            raise Unreadable(formats.TOO_MUCH_TEXT)
        tag = colour_tags.tag_of(image, path)
        pixels, gamma = decoded(image, path, tag.gamma if tag else None)
        rgb, alpha = _split(pixels)
        if tag:
            rgb = rgb.point(_FULL_RANGE * 3) if tag.is_narrow else rgb
            return Picture(rgb, alpha, tag._replace(gamma=gamma).profile())
        space = icc.space_of(profile) if isinstance(profile, bytes) else ""
        if space == "CMYK" == pixels.mode:
            rgb = icc.to_srgb(pixels, profile).convert("RGB")
        elif space == "GRAY":  # a PNG in colour cannot carry it
            ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
            rgb = rgb.point(list(icc.to_srgb(ramp, profile).convert("L").tobytes()) * 3)
        return Picture(rgb, alpha, profile if space == "RGB" else None)


def read_mask(source: PictureSource) -> np.ndarray:
    """True where to repaint."""
    return read_mask_with_notice(source).area


def read_mask_with_notice(source: PictureSource) -> Mask:
    """Its colour tags are passed over, as its values stand for no colours."""
    with _opened(source, "mask") as (image, path):
        rgb, alpha = _split(decoded(image, path)[0])
    return mask_of(rgb, alpha)


def stored_size(source: PictureSource, role: str = "image") -> tuple[int, int]:
    """From the header alone, and so before any rotation."""
    with _opened(source, role) as (image, _):
        return image.size


def _split(pixels: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    rgb = pixels if pixels.mode == "RGB" else pixels.convert("RGB")
    rgb.info = {}
    return rgb, pixels.getchannel("A") if pixels.mode == "RGBA" else None


@contextlib.contextmanager
def _opened(source: PictureSource, role: str) -> Iterator[tuple[Image.Image, Path | None]]:
    name = f"The {picture_label(role)}"
    try:
        if isinstance(source, Image.Image):
            yield source, None
        else:
            name += f" '{Path(source).name}'"
            with _opened_file(Path(source)) as image:
                yield image, Path(source)
    except Unreadable as fault:
        raise BadInput(f"{name} {fault}") from None


@contextlib.contextmanager
def _opened_file(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=formats.FORMATS) as image,
        ):
            formats.check(image)
            if image.width * image.height > MAX_PIXELS:
                raise Unreadable(_TOO_LARGE)
            if max(image.size) > MAX_SIDE:
                raise Unreadable(f"has a side of more than {MAX_SIDE:,} pixels. Crop it first.")
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(_TOO_LARGE) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        try:
            raise Unreadable(formats.fault(path, error)) from None
        except OSError as cause:
            raise Unreadable(f"cannot be opened: {cause.strerror}. Check the path.") from None
