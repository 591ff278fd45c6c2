"""Opens pictures and masks however they were saved."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from shardstudio.errors import BadInput
from shardstudio.imaging.io import formats, icc
from shardstudio.imaging.io.formats import Unreadable, unsupported
from shardstudio.imaging.masks.mask_files import Mask, mask_of
from shardstudio.imaging.metadata.embedded import MOST_BYTES
from shardstudio.requests.options import PictureSource, picture_label

MAX_PIXELS = 100_000_000
MAX_SIDE = 250_000  # scaling takes memory for each row and column, too
_TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} megapixels. Reduce it first."
_FULL_RANGE = [min(255, max(0, round((level - 16) * 255 / 219))) for level in range(256)]
_KEY_SCALES = {"L;2": 85, "L;4": 17}  # Pillow scales such pixels, but not their transparent value
_DEEP_COLOUR = "RGB;16B", "RGBA;16B"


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

    @property
    def is_transparent(self) -> bool:
        """Anywhere. Many opaque pictures have an alpha too."""
        return self.alpha is not None and any(self.alpha.histogram()[:255])

    def in_srgb(self) -> Image.Image:
        """With its alpha, if it has one."""
        rgb = icc.to_srgb(self.rgb, self.icc_profile)
        return rgb if self.alpha is None else Image.merge("RGBA", (*rgb.split(), self.alpha))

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
        tag = icc.tag_of(image, path)
        pixels, gamma = _decoded(image, path, tag.gamma if tag else None)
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
        rgb, alpha = _split(_decoded(image, path)[0])
    return mask_of(rgb, alpha)


def stored_size(source: PictureSource, role: str = "image") -> tuple[int, int]:
    """From the header alone, and so before any rotation."""
    with _opened(source, role) as (image, _):
        return image.size


def upright_size(source: PictureSource, role: str = "image") -> tuple[int, int]:
    """It reads a whole file, as only that tells how each format's reader turns it."""
    is_bare = isinstance(source, Image.Image) and not source.getexif()
    return stored_size(source) if is_bare else read_picture(source, role).rgb.size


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


def _decoded(
    image: Image.Image, path: Path | None, gamma: float | None = None
) -> tuple[Image.Image, float | None]:
    """The pixels upright and in 8 bits, where Pillow alone would misread them, and their gamma.

    A transparent value becomes alpha. Deep pixels get sRGB's curve, since 8 bits of linear light
    would show bands in the shadows.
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
