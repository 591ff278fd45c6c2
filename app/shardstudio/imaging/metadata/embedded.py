"""The texts in a PNG's small chunks, and those that other tools keep in EXIF, by the same names.

Pillow would decode the whole picture to reach the chunks that follow it.
"""

import contextlib
import json
import os
import re
import struct
import warnings
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata import xmp

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXTS = b"tEXt", b"zTXt", b"iTXt"
MOST_BYTES = 64 * 2**20
_EXIF_FORMATS = ("JPEG", "WEBP", "AVIF")
_NAMED = re.compile(r"(prompt|workflow):\s*(?=\{)", re.IGNORECASE)
_SETTINGS = re.compile(r'Steps: \d|"(steps|num_inference_steps)":')


def png_texts(path: Path, keywords: Collection[str]) -> dict[str, str]:
    """A damaged chunk gives an empty text, and a file that is no PNG gives no texts."""
    chunks = {}
    try:
        with path.open("rb") as file:
            for kind, body, is_intact in _chunks(file, _TEXTS):
                name, _, data = body.partition(b"\0")
                if (keyword := name.decode("latin-1")) in keywords:
                    chunks[keyword] = kind, data if is_intact else b""
    except OSError:
        return {}
    return {keyword: _text(*chunk) for keyword, chunk in chunks.items()}


def is_png(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(8) == _SIGNATURE
    except OSError:
        return False


def read_chunk(path: Path, kind: bytes) -> bytes:
    """The first of that kind. It is empty if there is none."""
    with path.open("rb") as file:
        return next((body for _, body, is_intact in _chunks(file, [kind]) if is_intact), b"")


def _chunks(file: BinaryIO, kinds: Collection[bytes]) -> Iterator[tuple[bytes, bytes, bool]]:
    if file.read(8) != _SIGNATURE:
        return
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"IEND" or not kind.isalpha():
            return
        if kind in kinds and length <= MOST_BYTES:
            body = file.read(length)
            yield kind, body, file.read(4) == struct.pack(">I", zlib.crc32(kind + body))
        else:
            file.seek(length + 4, os.SEEK_CUR)


def _text(kind: bytes, data: bytes) -> str:
    if kind == b"zTXt":
        data = _inflated(data[1:])
    elif kind == b"iTXt":
        text = data[2:].split(b"\0", 2)[-1]  # after a language and a translated keyword
        data = _inflated(text) if data.startswith(b"\1") else text
    try:
        return data.decode()  # some programs put UTF-8 where the standard asks for Latin-1
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _inflated(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(data, MOST_BYTES)
    except zlib.error:
        return b""
    return text if inflater.eof else b""


def exif_texts(path: Path, own_key: str) -> dict[str, str]:
    """With our own record, from XMP. Raises BadInput for a file that is none of these formats."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=_EXIF_FORMATS) as image,
        ):
            texts = _settings_among([*_exif_values(image.getexif()), image.info.get("comment")])
            with contextlib.suppress(ValueError, KeyError):
                texts[own_key] = xmp.read_texts(image.info["xmp"])["settings"]
            return texts
    except Exception:  # Pillow's plugins raise errors of many classes
        raise BadInput(
            f"'{path.name}' is damaged, or is no PNG, JPEG, WebP or AVIF picture. Settings are "
            "read only from those."
        ) from None


def exif_chunk_texts(data: bytes) -> dict[str, str]:
    """Of a PNG's eXIf chunk, as in a JPEG that was converted. A damaged one has none."""
    exif = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):
            exif.load(data)
            return _settings_among(_exif_values(exif))
    except Exception:  # Pillow raises errors of many classes
        return {}


def _exif_values(exif: Image.Exif) -> list[object]:
    """ComfyUI's savers each take other tags, such as the camera's make and model."""
    return [*exif.values(), exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)]


def _settings_among(values: list[object]) -> dict[str, str]:
    texts = (decoded(value) for value in values if isinstance(value, str | bytes))
    return dict(entry for text in texts for entry in _entries(text.strip("\0\ufeff \r\n")))


def is_settings(text: str) -> bool:
    """A ladder's caption may count its steps too, so those alone do not tell."""
    found = _settings_among([text])
    return bool(found) and bool(re.search(r"Sampler: |Seed: \d|[{]", text))


def decoded(value: str | bytes) -> str:
    """A user comment starts with the name of its encoding."""
    data = value.encode("latin-1", "replace") if isinstance(value, str) else value
    if data.startswith((b"UNICODE\0", b"ASCII\0\0\0", bytes(8))):
        data = data[8:]
    if b"\0" in data.rstrip(b"\0"):
        # Writers differ in the byte order, and most letters of any settings are ASCII.
        is_big_endian = data[0::2].count(0) >= data[1::2].count(0)
        return data.decode("utf-16-be" if is_big_endian else "utf-16-le", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # Latin-1, with Windows' quotes and dashes


def _entries(text: str) -> Iterator[tuple[str, str]]:
    if named := _NAMED.match(text):
        yield named[1].lower(), text[named.end() :]
    elif text.startswith("{") and re.search(r'"class_type\\?"', text):
        yield "prompt", _graph_in(text)
    elif text.startswith("{") and '"last_node_id' in text:
        yield "workflow", text
    elif _SETTINGS.search(text):
        yield "parameters", text


def _graph_in(text: str) -> str:
    """Some savers put the graph and the workflow into one object."""
    try:
        graph = json.loads(text).get("prompt", text)
        return graph if isinstance(graph, str) else json.dumps(graph)
    except (ValueError, RecursionError):
        return text
