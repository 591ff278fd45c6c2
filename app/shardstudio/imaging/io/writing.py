"""Writes a result as a PNG, a JPEG or a WebP, with its settings and its photo's details."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from shardstudio import drafts
from shardstudio.imaging.io.reading import Picture
from shardstudio.imaging.metadata import photo_details, xmp
from shardstudio.imaging.metadata.parameters import parameters_text
from shardstudio.imaging.metadata.photo_details import Details
from shardstudio.imaging.metadata.png_record import KEY, VERSION, Record
from shardstudio.requests.output import USUAL_QUALITY

SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
_TITLES = {"jpeg": "JPEG", "webp": "WebP"}
_LONGEST_SIDES = {"jpeg": 65500, "webp": 16383}
_MOST_JPEG_BYTES = 65500  # of its EXIF, and of its XMP
_NO_DETAILS = Details()
_NO_ALPHA = "A JPEG has no transparency, so what was transparent is white. PNG and WebP keep it."


@dataclass(frozen=True)
class Encoding:
    format: str = "png"
    quality: int | None = None
    location_from: Path | None = None  # the photo whose location and camera it gets


PNG = Encoding()


class Written(NamedTuple):
    format: str
    notices: list[str]


def write_png(image: Image.Image, path: Path, record: Record | None) -> Path:
    """Appears whole or not at all, and never replaces a file. Returns the name that it got."""
    with drafts.draft_in(path.parent) as draft:
        write_draft(image, draft, record)
        return drafts.commit(draft, drafts.free_name(path))


def write_draft(
    image: Image.Image,
    draft: Path,
    record: Record | None,
    details: Details = _NO_DETAILS,
    encoding: Encoding = PNG,
    earlier: str = "",
) -> Written:
    """``earlier`` is as for ``parameters_text``."""
    settings = {}
    if record is not None:
        stored = json.dumps({"version": VERSION, **record})
        settings = {KEY: stored, "parameters": parameters_text(record, earlier)}
    return write_with_texts(image, draft, settings, details, encoding)


def write_with_texts(
    image: Image.Image, draft: Path, settings: dict[str, str], details: Details, encoding: Encoding
) -> Written:
    """``settings`` has the texts as a PNG names them."""
    notices, profile = list(details.notices), image.info.get("icc_profile")
    if (photo := encoding.location_from) and not photo_details.has_location(photo):
        notices.append(f"{photo.name!r} has no location in its EXIF, so its result has none.")
    if max(image.size) > _LONGEST_SIDES.get(encoding.format, max(image.size)):
        notices.append(
            f"A {_TITLES[encoding.format]} has at most {_LONGEST_SIDES[encoding.format]:,} pixels "
            "a side, so a larger picture is written as a PNG."
        )
        encoding = replace(encoding, format="png")
    if encoding.format == "png":
        options = _png_options(image, settings, details, encoding)
    else:
        options = _lossy_options(settings, details, encoding)
    if encoding.format == "jpeg":
        if max(len(options["exif"]), len(options["xmp"])) > _MOST_JPEG_BYTES:
            notices.append("The settings are too long for a JPEG. Only PNG and WebP keep them.")
            options = _lossy_options({}, details, encoding)
        if image.mode == "RGBA":
            picture = Picture(image.convert("RGB"), image.getchannel("A"))
            notices += [_NO_ALPHA] if picture.is_transparent else []
            image = picture.flattened()
    if details.dpi:
        options["dpi"] = details.dpi
    drafts.make_folder(draft.parent)
    with draft.open("wb") as file:
        image.save(file, encoding.format, icc_profile=profile, **options)
    return Written(encoding.format, notices)


def _png_options(
    image: Image.Image, settings: dict[str, str], details: Details, encoding: Encoding
) -> dict[str, Any]:
    info = PngImagePlugin.PngInfo()
    for keyword, text in settings.items():
        info.add_text(keyword, text)
    for name, text in details.texts.items():
        info.add_text(photo_details.PNG_KEYWORDS[name], text)
    if details.texts:
        info.add_itxt(photo_details.XMP_KEYWORD, xmp.packet_of(details.texts))
    level = 6 if image.width * image.height < 5e6 else 2  # a photo would take ten seconds
    exif = _exif(details, encoding) if details.texts or encoding.location_from else b""
    return {"pnginfo": info, "compress_level": level, "exif": exif}


def _lossy_options(
    settings: dict[str, str], details: Details, encoding: Encoding
) -> dict[str, Any]:
    texts = {**details.texts, "settings": settings[KEY]} if KEY in settings else details.texts
    quality = encoding.quality or USUAL_QUALITY
    options = {
        "quality": quality,
        "exif": _exif(details, encoding, settings.get("parameters")),
        "xmp": xmp.packet_of(texts) if texts else b"",
    }
    if encoding.format == "webp":  # for a lossless one, its quality is the effort
        return options | (
            {"lossless": True, "exact": True, "quality": 30} if quality == 100 else {}
        )
    # Halved colour resolution would fray a red edge, however high the quality.
    return options | {"subsampling": "4:4:4" if quality >= USUAL_QUALITY else "4:2:0"}


def _exif(details: Details, encoding: Encoding, parameters: str | None = None) -> bytes:
    photo = encoding.location_from
    exif = photo_details.read_location(photo) if photo else Image.Exif()
    exif[Tag.Orientation] = 1
    for name, text in details.texts.items():
        exif[photo_details.EXIF_TAGS[name]] = text.encode()  # Pillow would keep only ASCII of a str
    if details.dpi:
        exif[Tag.XResolution], exif[Tag.YResolution] = details.dpi
        exif[Tag.ResolutionUnit] = 2
    if parameters:  # as Forge has them
        comment = b"UNICODE\0" + parameters.encode("utf-16-be")
        exif.get_ifd(ExifTags.IFD.Exif)[Tag.UserComment] = comment
    return exif.tobytes()
