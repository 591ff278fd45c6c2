"""Reads the header of a safetensors file, and checks that the file is whole."""

import json
from pathlib import Path
from typing import NamedTuple

from app.checkpoints.sources import incomplete
from app.errors import ModelError

_MAX_HEADER_BYTES = 100 * 2**20
Shapes = dict[str, tuple[int, ...]]


class Entry(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


def read_shapes(path: Path, owner: str | None = None) -> Shapes:
    return {key: entry.shape for key, entry in read_entries(path, owner).items()}


def read_entries(path: Path, owner: str | None = None) -> dict[str, Entry]:
    name = owner or path.name
    if path.suffix != ".safetensors":
        raise ModelError(
            f"{path.name} is not a .safetensors file. Other formats can run code when opened, "
            "so they are not loaded; convert it, or get its safetensors release."
        )
    try:
        with path.open("rb") as file:
            start = file.read(8)
            length = int.from_bytes(start, "little")
            if start == b"version ":
                raise incomplete(name, f"{path.name} is a Git LFS pointer (run `git lfs pull`)")
            header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        entries = {}
        for key, entry in header.items():
            span = (8 + length + offset for offset in entry["data_offsets"])
            entries[key] = Entry(entry["dtype"], tuple(entry["shape"]), *span)
        end = max(entry.end for entry in entries.values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise incomplete(name, f"{path.name} has no readable safetensors header") from None
    if (size := path.stat().st_size) < end:
        raise incomplete(name, f"{path.name} has {size:,} of its {end:,} bytes")
    return entries
