"""A picture's settings inside its PNG. docs/formats.md describes both chunks."""

import json
import uuid
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from shardstudio import drafts
from shardstudio.errors import BadInput
from shardstudio.imaging.metadata import embedded, invoke
from shardstudio.imaging.metadata.embedded import is_png, read_chunk
from shardstudio.imaging.metadata.parameters import parameters_text

KEY = "shardstudio"
VERSION = 1
Record = dict[str, Any]
# Automatic1111 and its relatives, ComfyUI's two, and InvokeAI's.
_OF_OTHER_TOOLS = ("parameters", "prompt", "workflow", "invokeai_metadata", *invoke.UNREAD)


def write_png(image: Image.Image, path: Path, record: Record | None) -> Path:
    """Appears whole or not at all, and never replaces a file. Returns the name that it got."""
    with drafts.draft_in(path.parent) as draft:
        write_draft(image, draft, record)
        return drafts.commit(draft, free_name(path))


def free_name(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}") if path.exists() else path


def write_draft(image: Image.Image, draft: Path, record: Record | None) -> None:
    info = PngImagePlugin.PngInfo()
    if record is not None:
        info.add_text(KEY, json.dumps({"version": VERSION, **record}))
        info.add_text("parameters", parameters_text(record))
    drafts.make_folder(draft.parent)
    with draft.open("wb") as file:
        level = 6 if image.width * image.height < 5e6 else 2  # a photo would take ten seconds
        profile = image.info.get("icc_profile")
        image.save(file, "PNG", pnginfo=info, compress_level=level, icc_profile=profile)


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
        raise BadInput(f"The settings in '{path.name}' are damaged. Use the PNG as it was saved.")
    return record


def read_settings(path: Path) -> dict[str, str]:
    """The texts in which we or another tool keep settings. There is at least one."""
    if not (texts := embedded.png_texts(path, (KEY, *_OF_OTHER_TOOLS))):
        if is_png(path):
            texts = _texts_of_animation(path) or embedded.exif_chunk_texts(
                read_chunk(path, b"eXIf")
            )
        else:
            texts = embedded.exif_texts(path)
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
