"""The file formats that can be read, and the true reason why some other file cannot."""

import contextlib
import re
import warnings
from pathlib import Path

import pillow_heif
from PIL import Image, PngImagePlugin, TiffImagePlugin

from shardstudio.imaging.metadata.embedded import MOST_BYTES

pillow_heif.register_heif_opener()
# Pillow's own limit is 1 MiB, which an editor's history or a printer's profile passes.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MOST_BYTES

# Listed, since some of Pillow's other formats run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
TOO_MUCH_TEXT = (
    f"has more than {MOST_BYTES // 2**20} MiB of text or of colour profile. Save it without them."
)
_DAMAGED = "is truncated or damaged. Save or copy it again."
_USE = "Use JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or HEIC."
_RAW = "a camera's RAW file"
_HEAD_BYTES = 2048
_OURS = {
    "JPEG": rb"\xff\xd8",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}.\0\0\0",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavi[fs]",
    "HEIF": rb"....ftyp(he[iv].|m[is]f.|avci|vvic|j2ki|jpeg)",
}
_CUT_SIGNATURE = rb"\xff|[\0\x89].*|RI?F?|RIFF.*|B|BM(.{0,3}|...\0.*)|GI?F?8?[79]?|II?[*+]?|MM?\0?"
# By how they start. These are tried first, as some begin like one of ours.
_OTHERS = {
    _RAW: rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|FOVb|II.{4}HEAPCCDR|\0MRM|....ftypcrx ",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<(\?xml|!--|!DOCTYPE svg).*)?<svg[\s>]",
    "a PDF": rb"%PDF-",
    "a PostScript file": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a Photoshop file": rb"8BPS",
    "a GIMP file": rb"gimp xcf",
    "a Krita or OpenRaster file": rb"PK.{28}mimetype(application/x-krita|image/openraster)",
    "a JPEG XL file": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000 file": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a JPEG XR file": rb"II\xbc\x01",
    "a JPEG-LS file": rb"\xff\xd8\xff\xf7",
    "a PNG in Apple's CgBI form": rb"\x89PNG.{8}CgBI",
    "an OpenEXR file": rb"v/1\x01",
    "a Radiance HDR file": rb"#\?(RADIANCE|RGBE)",
    "a Netpbm file": rb"P[1-6fF]\s+(#|\d+\s+\d)|P7\nWIDTH",
    "an icon file": rb"\0\0[\1\2]\0[^\0]\0|icns\0",
    "a DDS texture": rb"DDS \x7c\0",
    "a QOI file": rb"qoif\0",
    "a DICOM file": rb".{128}DICM",
    "a video": rb"....ftyp(iso.|mp4.|qt  |M4V |3g..|avc1)|\x1aE\xdf\xa3|RIFF....AVI ",
}
_TIFF_COMPRESSIONS = {*TiffImagePlugin.COMPRESSION_INFO} - {50001}  # Pillow's libtiff lacks WebP
_SAYS_UNSUPPORTED = "unsupported|not supported|cannot handle|no decoding plugin"
_DNG_VERSION, _SUBFILE_TYPE = 50706, 254


class Unreadable(Exception):
    """Its text follows the file's name in a sentence."""


def unsupported(what: str, instead: str = "PNG or JPEG") -> str:
    return f"is {what}, which is not supported. Export it as {instead}."


def check(image: Image.Image) -> None:
    """Many RAW files open as a TIFF, whose picture is only their preview."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        image.fp.seek(0)  # type: ignore[union-attr]
        head = image.fp.read(16)  # type: ignore[union-attr]
        if _is_raw(image.tag_v2) or re.match(_OTHERS[_RAW], head, re.DOTALL):
            raise Unreadable(unsupported(_RAW))


def format_of(path: Path) -> str:
    """One of FORMATS, by its content. PNG stands in for one that cannot be told."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _match(_OURS, file.read(_HEAD_BYTES)) or "PNG"
    return "PNG"


def fault(path: Path, error: Exception) -> str:
    """Why Pillow raised this error. It follows the file's name in a sentence."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        return "is an empty file. Save or copy it again."
    if other := _match(_OTHERS, head):
        return unsupported(other)
    if (kind := _match(_OURS, head)) is None:
        if len(head) < 18 and re.fullmatch(_CUT_SIGNATURE, head, re.DOTALL):
            return _DAMAGED
        if not re.search(rb"[\0-\x08\x0e-\x1f]", head) or head[:2] in (b"\xff\xfe", b"\xfe\xff"):
            return f"is not a picture, but a text file. {_USE}"
        if path.suffix.lower() == ".tga":  # it has no signature
            return unsupported("a TGA file")
        return f"is not a picture, or not in a supported format. {_USE}"
    with warnings.catch_warnings(action="ignore"):
        if kind == "TIFF":
            return _tiff_fault(path)
        reason = f"{error} {_refusal(path, kind)}"
    if "MAX_TEXT_" in reason:
        return TOO_MUCH_TEXT
    if re.search(_SAYS_UNSUPPORTED, reason, re.IGNORECASE):
        return unsupported(f"a rare kind of {kind}")
    return _DAMAGED


def _match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((n for n, start in signatures.items() if re.match(start, head, re.DOTALL)), None)


def _refusal(path: Path, kind: str) -> str:
    """Image.open does not pass on why a format's own reader refused a header."""
    Image.init()
    try:
        with path.open("rb") as file:
            Image.OPEN[kind][0](file, "")
    except Exception as error:
        return str(error)
    return ""


def _tiff_fault(path: Path) -> str:
    """One whose tags and strips are all there is not truncated."""
    try:
        with path.open("rb") as file:
            head = file.read(16)
            tags = TiffImagePlugin.ImageFileDirectory_v2(head if head[2] == 43 else head[:8])
            file.seek(tags.next)
            tags.load(file)
        if _is_raw(tags):
            return unsupported(_RAW)
        starts = tags.get(TiffImagePlugin.STRIPOFFSETS) or tags[TiffImagePlugin.TILEOFFSETS]
        sizes = tags.get(TiffImagePlugin.STRIPBYTECOUNTS) or tags[TiffImagePlugin.TILEBYTECOUNTS]
        if max(map(sum, zip(starts, sizes, strict=True))) > path.stat().st_size:
            return _DAMAGED
        if tags.get(TiffImagePlugin.COMPRESSION, 1) not in _TIFF_COMPRESSIONS:
            return unsupported("a TIFF with a rare compression")
        if _refusal(path, "TIFF"):
            bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
            channels = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
            return unsupported(f"a rare kind of TIFF (channels: {channels:d}, bits: {bits:d})")
    except Exception:  # a tag may be missing, or hold anything
        pass
    return _DAMAGED


def _is_raw(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    has_sensor_values = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) in (32803, 34892)
    is_preview = tags.get(_SUBFILE_TYPE) == 1 and TiffImagePlugin.SUBIFD in tags
    return _DNG_VERSION in tags or has_sensor_values or is_preview
