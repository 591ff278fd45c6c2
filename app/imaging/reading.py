"""Opens pictures and masks however they were saved."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from app.errors import BadInput
from app.options import PictureSource

pillow_heif.register_heif_opener()

MAX_PIXELS = 100_000_000
MAX_SIDE = 250_000  # scaling takes memory for each row and column, too
# Listed, since some of Pillow's other formats run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")


@dataclass(frozen=True)
class Picture:
    """Upright, with 8 bits a channel."""

    rgb: Image.Image
    alpha: Image.Image | None = None
    icc_profile: bytes | None = None

    def flattened(self, background: str = "white") -> Image.Image:
        if self.alpha is None:
            return self.rgb
        return Image.composite(self.rgb, Image.new("RGB", self.rgb.size, background), self.alpha)

    def image(self) -> Image.Image:
        image = (
            Image.merge("RGBA", (*self.rgb.split(), self.alpha)) if self.alpha else self.rgb.copy()
        )
        image.info = {"icc_profile": self.icc_profile} if self.icc_profile else {}
        return image


def read_picture(source: PictureSource, role: str = "image") -> Picture:
    """``role`` names the input in messages."""
    if isinstance(source, Image.Image):
        return _normalised(source)
    with _opened(source, role) as image:
        return _normalised(image)


def stored_size(source: PictureSource, role: str = "image") -> tuple[int, int]:
    """From the header alone, and so before any rotation."""
    if isinstance(source, Image.Image):
        return source.size
    with _opened(source, role) as image:
        return image.size


@contextlib.contextmanager
def _opened(source: Path, role: str) -> Iterator[Image.Image]:
    name = f"{role} '{Path(source).name}'"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_SIDE:
                raise BadInput(
                    f"{name} has a side of more than {MAX_SIDE:,} pixels. Crop it first."
                )
            yield image
    except Image.DecompressionBombError:
        raise BadInput(
            f"{name} has more than {MAX_PIXELS // 10**6} megapixels. Reduce it first."
        ) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadInput(f"{name} cannot be opened: {error.strerror}. Check the path.") from None
    except UnidentifiedImageError:
        raise BadInput(
            f"{name} is not a picture, or is damaged. Use JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or "
            "HEIC."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        raise BadInput(f"{name} is truncated or damaged. Save or copy it again.") from None


def _normalised(image: Image.Image) -> Picture:
    image.load()
    profile = image.info.get("icc_profile") or None
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    space = profile[16:20] if profile else b""
    if image.mode == "CMYK" and space == b"CMYK":
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
        image = (
            ImageCms.profileToProfile(
                image, source, ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            or image
        )
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    rgb = image.convert("RGB")
    rgb.info = {}
    return Picture(rgb, alpha, profile if space == b"RGB " else None)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow clips deep gray pictures where they need scaling."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def read_mask(source: PictureSource) -> np.ndarray:
    """True where to repaint: painted on transparency, or else bright on black."""
    picture = read_picture(source, "mask")
    if picture.alpha is not None:
        alpha = np.asarray(picture.alpha)
        if not alpha.all():
            return alpha > 0  # a half-opaque brush counts in full
    return np.asarray(picture.rgb).max(axis=2) >= 128  # so that a red brush counts as well
