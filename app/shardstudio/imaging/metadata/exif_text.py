"""The settings that other tools keep in EXIF, named as the PNG chunks that hold the same."""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, Image

from shardstudio.errors import BadInput

FORMATS = ("JPEG", "WEBP", "AVIF")
_NAMED = re.compile(r"(prompt|workflow):\s*(?=\{)", re.IGNORECASE)
_SETTINGS = re.compile(r'Steps: \d|"(steps|num_inference_steps)":')


def read_texts(path: Path) -> dict[str, str]:
    """No pixel is decoded. Raises BadInput for a file that is none of these formats."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            return _texts([*_values(image.getexif()), image.info.get("comment")])
    except Exception:  # Pillow's plugins raise errors of many classes
        raise BadInput(
            f"'{path.name}' is damaged, or is no PNG, JPEG, WebP or AVIF picture. Settings are "
            "read only from those."
        ) from None


def texts_in_chunk(data: bytes) -> dict[str, str]:
    """Of a PNG's eXIf chunk, as in a JPEG that was converted. A damaged one has none."""
    exif = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):
            exif.load(data)
            return _texts(_values(exif))
    except Exception:  # Pillow raises errors of many classes
        return {}


def _values(exif: Image.Exif) -> list[object]:
    """ComfyUI's savers each take other tags, such as the camera's make and model."""
    return [*exif.values(), exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)]


def _texts(values: list[object]) -> dict[str, str]:
    texts = (_decoded(value) for value in values if isinstance(value, str | bytes))
    return dict(entry for text in texts for entry in _entries(text.strip("\0\ufeff \r\n")))


def _decoded(value: str | bytes) -> str:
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
        return data.decode("latin-1")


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
