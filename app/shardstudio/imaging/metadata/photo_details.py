"""What a photo brings beside its pixels, and passes on to a result."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageCms, IptcImagePlugin
from PIL.ExifTags import Base as Tag

from shardstudio.imaging.io import formats, icc
from shardstudio.imaging.metadata import embedded, xmp

EXIF_TAGS = {"author": Tag.Artist, "copyright": Tag.Copyright, "caption": Tag.ImageDescription}
PNG_KEYWORDS = {"author": "Author", "copyright": "Copyright", "caption": "Description"}
XMP_KEYWORD = "XML:com.adobe.xmp"
_IPTC_FIELDS = {"author": (2, 80), "copyright": (2, 116), "caption": (2, 120)}
_WINDOWS_TAGS = {"author": Tag.XPAuthor, "caption": Tag.XPTitle}
_RAW = "Raw profile type "
_CAMERA = (Tag.Make, Tag.Model, Tag.CameraSerialNumber)
_SERIALS = (Tag.BodySerialNumber, Tag.LensSerialNumber)
_MOST_BYTES = 6000  # of a text, so that all three fit a JPEG
_SPACES = {"CMYK": "CMYK", "LAB": "Lab", **dict.fromkeys(("1", "L", "LA", "I", "F"), "gray")}
_PHOTOSHOP_RESOLUTION = 0x03ED
_UNSET_DPI = (72, 96)  # what programs write when nobody has chosen one
_PER_INCH = {2: 1, 3: 2.54}  # by EXIF's unit


@dataclass(frozen=True)
class Details:
    texts: Mapping[str, str] = field(default_factory=dict)  # author, copyright and caption
    dpi: tuple[float, float] | None = None  # of the upright picture
    notices: tuple[str, ...] = ()


def read_details(path: Path) -> Details:
    """From the header. Programs keep one text in several places, and XMP's has every letter."""
    texts, dpi, notices = dict[str, str](), None, []
    readers: list[Callable[[Any], Mapping[str, str]]] = [_of_png, _of_exif, _of_iptc, _of_xmp]
    with _opened(path) as image:
        for read in readers:
            try:
                texts |= {name: text for name, text in read(image).items() if _is_worded(text)}
            except Exception:  # Pillow's parsers raise errors of many classes
                notices = [
                    f"Some metadata of {path.name!r} is damaged. Check the result's author and "
                    "copyright."
                ]
        with contextlib.suppress(Exception):  # as above
            dpi = _dpi(image)
    for name, text in texts.items():
        texts[name] = text.strip().encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore")
        if len(texts[name]) < len(text.strip()):
            notices.append(f"The {name} of {path.name!r} is cut to {_MOST_BYTES:,} bytes.")
    return Details(texts, dpi, tuple(notices))


def read_location(path: Path) -> Image.Exif:
    """Its position, and its camera with the serial numbers."""
    kept = Image.Exif()
    with _opened(path) as image, contextlib.suppress(Exception):  # read_details tells of damage
        exif = _exif(image)
        kept.update((tag, exif[tag]) for tag in _CAMERA if tag in exif)
        inner = exif.get_ifd(ExifTags.IFD.Exif)
        if serials := {tag: inner[tag] for tag in _SERIALS if tag in inner}:
            kept.get_ifd(ExifTags.IFD.Exif).update(serials.items())
        if position := exif.get_ifd(ExifTags.IFD.GPSInfo):
            kept.get_ifd(ExifTags.IFD.GPSInfo).update(position)
        kept.tobytes()  # a value of the wrong type must not cost the picture
        return kept
    return Image.Exif()


def has_location(path: Path) -> bool:
    return bool(read_location(path).get_ifd(ExifTags.IFD.GPSInfo))


def keep_colour_space(result: Image.Image, path: Path) -> list[str]:
    """Gives an sRGB result its photo's own sRGB profile. Returns a notice if the space changed."""
    if result.info.get("icc_profile"):
        return []
    with _opened(path) as image:
        tag = icc.tag_of(image, path)
        profile = tag.profile() if tag else image.info.get("icc_profile")
        space = _SPACES.get(image.mode.partition(";")[0])
    if not space and isinstance(profile, bytes) and icc.space_of(profile) == "RGB":
        if icc.is_srgb(profile):
            result.info["icc_profile"] = profile
        else:
            space = "another colour space" if tag else _profile_name(profile)
    return [f"{path.name!r} is in {space}, and its result is in sRGB."] if space else []


def _profile_name(profile: bytes) -> str:
    name = ImageCms.getProfileDescription(io.BytesIO(profile)).strip()
    return name if name and name.isprintable() and len(name) < 80 else "another colour space"


@contextlib.contextmanager
def _opened(path: Path) -> Any:
    with (
        warnings.catch_warnings(action="ignore"),
        Image.open(path, formats=formats.FORMATS) as image,
    ):
        if image.format == "PNG":  # these may follow the pixels
            keywords = XMP_KEYWORD, *PNG_KEYWORDS.values(), f"{_RAW}xmp", f"{_RAW}exif"
            image.info.update(embedded.png_texts(path, keywords).items())
            image.info["xmp"] = image.info.get(XMP_KEYWORD, "").encode()
            if chunk := embedded.read_chunk(path, b"eXIf"):
                image.info["exif"] = chunk
        yield image


def _exif(image: Image.Image) -> Image.Exif:
    return Image.Image.getexif(image)  # a PNG's own method would decode the picture


def _raw_profile(image: Image.Image, kind: str) -> bytes:
    """ImageMagick keeps one in a PNG as its name, its length, and then hexadecimal digits."""
    return bytes.fromhex("".join(image.info.get(_RAW + kind, "").split()[2:]))


def _is_worded(text: str) -> bool:
    """Other tools keep their settings in the caption, and ours must not be mistaken for those."""
    return bool(text.strip()) and not embedded.is_settings(text)


def _of_png(image: Image.Image) -> dict[str, str]:
    return {name: str(image.info.get(keyword, "")) for name, keyword in PNG_KEYWORDS.items()}


def _of_exif(image: Image.Image) -> dict[str, str]:
    exif, texts = _exif(image), {}
    for name, tag in _WINDOWS_TAGS.items():
        texts[name] = bytes(exif.get(tag, b"")).decode("utf-16-le", "replace").strip("\0")
    for name, tag in EXIF_TAGS.items():
        value = exif.get(tag, "")
        data = value.encode("latin-1") if isinstance(value, str) else bytes(value)
        # A zero parts the photographer's copyright from the editor's.
        texts[name] = embedded.decoded(data.replace(b"\0", b" ")).strip() or texts.get(name, "")
    return texts


def _of_iptc(image: Any) -> dict[str, str]:
    fields = IptcImagePlugin.getiptcinfo(image) or {}
    values = {name: fields.get(key) or b"" for name, key in _IPTC_FIELDS.items()}
    return {
        name: embedded.decoded(b"; ".join(value) if isinstance(value, list) else value)
        for name, value in values.items()
    }


def _of_xmp(image: Image.Image) -> dict[str, str]:
    packet = image.info.get("xmp") or _raw_profile(image, "xmp")
    texts = xmp.read_texts(packet) if packet else {}
    return {name: text for name, text in texts.items() if name in EXIF_TAGS}


def _dpi(image: Image.Image) -> tuple[float, float] | None:
    """A program may set it in one place, and leave the camera's 72 in another."""
    exif, info, stated = _exif(image), image.info, []
    if (unit := _PER_INCH.get(exif.get(Tag.ResolutionUnit, 2))) and Tag.XResolution in exif:
        across = exif[Tag.XResolution]
        stated.append((unit * across, unit * exif.get(Tag.YResolution, across)))
    # Without a JFIF header that has one, Pillow makes up 72.
    if "dpi" in info and (image.format not in ("JPEG", "MPO") or info.get("jfif_unit")):
        stated.append(info["dpi"])
    if own := info.get("photoshop", {}).get(_PHOTOSHOP_RESOLUTION):
        stated.append((own["XResolution"], own["YResolution"]))
    valid = [(_as_typed(x), _as_typed(y)) for x, y in stated if 1 < x < 65535 and 1 < y < 65535]
    if not valid:
        return None
    across, down = min(valid, key=lambda dpi: dpi[0] in _UNSET_DPI)
    orientation = info.get("original_orientation") or exif.get(Tag.Orientation)  # HEIF's, first
    return (down, across) if orientation in (5, 6, 7, 8) else (across, down)


def _as_typed(dpi: float) -> float:
    """A PNG counts whole pixels to the metre, so 300 comes back as 299.9994."""
    return float(round(dpi) if math.isclose(dpi, round(dpi), abs_tol=0.02) else dpi)
