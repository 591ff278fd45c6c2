"""Reads a picture's settings from its file. docs/formats.md says where they are."""

import json
from pathlib import Path
from typing import Any

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata import embedded, invoke
from shardstudio.imaging.metadata.embedded import is_png, read_chunk

KEY = "shardstudio"
VERSION = 1
Record = dict[str, Any]
# Automatic1111 and its relatives, ComfyUI's two, and InvokeAI's.
_OF_OTHER_TOOLS = ("parameters", "prompt", "workflow", "invokeai_metadata", *invoke.UNREAD)
KEYWORDS = (KEY, *_OF_OTHER_TOOLS)


def read_record(path: Path) -> Record:
    texts = read_settings(path)
    if KEY not in texts:
        raise BadInput(
            f"'{path.name}' holds another tool's settings, not Shard Studio's. Drop it on the page "
            "to restore what can be restored."
        )
    try:
        record = json.loads(texts[KEY])
        version, known = record["version"], isinstance(record["pipeline"], str)
        newer = version > VERSION
    except (ValueError, KeyError, TypeError, RecursionError):
        known = newer = False
    if newer:
        raise BadInput(f"'{path.name}' was made by a newer Shard Studio. Upgrade to read it.")
    if not known:
        raise BadInput(f"The settings in '{path.name}' are damaged. Use the file as it was saved.")
    return record


def read_settings(path: Path) -> dict[str, str]:
    """The texts in which we or another tool keep settings. There is at least one."""
    if not (texts := embedded.png_texts(path, KEYWORDS)):
        if is_png(path):
            texts = _texts_of_animation(path) or embedded.exif_chunk_texts(
                read_chunk(path, b"eXIf")
            )
        else:
            texts = embedded.exif_texts(path, KEY)
    if not texts:
        raise _no_settings(path)
    return texts


def _texts_of_animation(path: Path) -> dict[str, str]:
    """ComfyUI gives an animated PNG chunks of its own kind, and the graph comes first."""
    name, _, text = read_chunk(path, b"comf").decode("latin-1").partition("\0")
    return {name: text} if name in _OF_OTHER_TOOLS else {}


def _no_settings(path: Path) -> BadInput:
    return BadInput(
        f"'{path.name}' holds no Shard Studio settings, nor any of Forge, ComfyUI or InvokeAI. If "
        "one of these made it, use the file as it was saved: editors and chat programs remove them."
    )
