"""A picture's settings inside its PNG. docs/formats.md describes both chunks."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from app.errors import BadInput

KEY = "shardstudio"
VERSION = 1
Record = dict[str, Any]


def write_png(image: Image.Image, path: Path, record: Record | None) -> Path:
    """Appears whole or not at all, and never replaces a file. Returns the name that it got."""
    info = PngImagePlugin.PngInfo()
    if record is not None:
        info.add_text(KEY, json.dumps({"version": VERSION, **record}))
        info.add_text("parameters", parameters_text(record))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            level = 6 if image.width * image.height < 5e6 else 2  # a photo would take ten seconds
            image.save(
                file,
                "PNG",
                pnginfo=info,
                compress_level=level,
                icc_profile=image.info.get("icc_profile"),
            )
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            path = path.with_stem(f"{path.stem}-{draft.stem[1:9]}")
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_record(path: Path) -> Record:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            record = json.loads(image.info[KEY])
        version, known = record["version"], isinstance(record["pipeline"], str)
        newer = version > VERSION
    except (OSError, ValueError, KeyError, TypeError, SyntaxError, Image.DecompressionBombError):
        known = newer = False
    if newer:
        raise BadInput(f"'{path.name}' was made by a newer Shard Studio. Upgrade to read it.")
    if not known:
        raise BadInput(
            f"'{path.name}' holds no Shard Studio settings. Use the PNG as it was saved: editors "
            "and chat programs remove them."
        )
    return record


def parameters_text(record: Record) -> str:
    """The layout that Automatic1111 began, and that many tools read."""
    fields = {
        "Steps": record["steps"],
        "Sampler": record.get("sampler", "euler"),
        "CFG scale": record["guidance"],
        "Seed": record["seed"],
        "Size": "{}x{}".format(*record["size"]),
        "Model": record["model"],
        "Denoising strength": record.get("strength"),
    }
    for index, control in enumerate(record.get("controls", ())):
        fields[f"ControlNet {index}"] = (
            "Module: {preprocess}, Model: {controlnet}, Weight: {scale}, "
            "Guidance Start: {start}, Guidance End: {end}".format(**control)
        )
    tags = "".join(
        f" <lora:{Path(lora['name']).stem}:{lora['weight']}>" for lora in record["loras"]
    )
    lines = [record["prompt"] + tags]
    if record.get("negative_prompt"):
        lines.append(f"Negative prompt: {record['negative_prompt']}")
    lines.append(
        ", ".join(
            f"{name}: {_quoted(value)}" for name, value in fields.items() if value is not None
        )
    )
    return "\n".join(lines).replace("\0", "")


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if any(c in text for c in ',:\n"') else text
