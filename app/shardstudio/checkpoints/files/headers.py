"""What a safetensors or GGUF file holds, without its weights, and whether it is whole."""

import functools
import json
import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from safetensors import SafetensorError, safe_open

from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.errors import ModelError
from shardstudio.requests.tasks import WEIGHT_SUFFIXES

_UNREADABLE = "has no readable safetensors header"
_MOST_SIDES = 5


class Entry(NamedTuple):
    dtype: str  # as safetensors or GGUF names it
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


def read_shapes(path: Path, owner: str | None = None) -> dict[str, tuple[int, ...]]:
    return {key: entry.shape for key, entry in read_entries(path, owner).items()}


def read_entries(path: Path, owner: str | None = None) -> dict[str, Entry]:
    if path.suffix.lower() not in WEIGHT_SUFFIXES:
        raise ModelError(
            f"{path.name} is not a .safetensors or .gguf file. Other formats can run code when "
            "opened, so they are not loaded; convert it, or get its safetensors release."
        )
    if path.suffix.lower() == ".gguf":
        return _gguf_entries(path, owner or path.name)
    try:
        # "numpy" imports no torch, and names every dtype as long as no tensor is read.
        with safe_open(path, framework="numpy", backend="pread") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            tensors = {key: (s.get_dtype(), tuple(s.get_shape())) for key, s in slices.items()}
        file_bytes = path.stat().st_size
    except (OSError, SafetensorError) as error:
        raise incomplete(owner or path.name, f"{path.name} {_fault(path, error)}") from None
    if not tensors:
        raise incomplete(owner or path.name, f"{path.name} {_UNREADABLE}")
    # The library gives no offsets, but has checked that the tensors fill the file to its end.
    start = file_bytes - sum(_size_bytes(*tensor) for tensor in tensors.values())
    entries = {}
    for key, (dtype, shape) in tensors.items():
        entries[key] = Entry(dtype, shape, start, start + _size_bytes(dtype, shape))
        start = entries[key].end
    return entries


def read_metadata(path: Path) -> dict[str, str]:
    """The notes that a trainer or a converter has left in a whole safetensors file."""
    if path.suffix.lower() == ".gguf":
        return {}
    with safe_open(path, framework="numpy", backend="pread") as file:
        return file.metadata() or {}


class _TensorReader(gguf.GGUFReader):
    """Steps over long arrays. Parsing a text encoder's vocabulary takes seconds and much memory."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == gguf.GGUFValueType.INT32 and count <= _MOST_SIDES:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", self.data.data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]


def _language_prefix(reader: gguf.GGUFReader) -> str:
    """Language models of several kinds have the same tensors, so their kind goes before those."""
    architecture = reader.get_field("general.architecture")
    if architecture and any(tensor.name.startswith("blk.") for tensor in reader.tensors):
        return f"{architecture.contents()}."
    return ""


def _true_shape(reader: gguf.GGUFReader, tensor: gguf.ReaderTensor) -> tuple[int, ...]:
    """ComfyUI-GGUF reshapes what has too many sides or too short rows, and notes what it was."""
    shape = tuple(tensor.shape[::-1].tolist())
    noted = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
    if not noted or noted.types != [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]:
        return shape
    sides = tuple(noted.contents())
    return sides if math.prod(sides) == math.prod(shape) and min(sides) > 0 else shape


def _gguf_entries(path: Path, owner: str) -> dict[str, Entry]:
    try:
        reader = _TensorReader(path)
        tensors, prefix = reader.tensors, _language_prefix(reader)
    except (OSError, ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise ModelError(
                f"{path.name} is a GGUF file with a type of quantisation that is not supported. "
                "Use its Q8_0 or Q4_K release."
            ) from None
        fault = "is cut short" if "reshape" in str(error) else "has no readable GGUF header"
        raise incomplete(owner, f"{path.name} {fault}") from None
    if not tensors:
        raise incomplete(owner, f"{path.name} is a GGUF file with no tensors")
    return {
        prefix + tensor.name: Entry(
            tensor.tensor_type.name,
            _true_shape(reader, tensor),
            tensor.data_offset,
            tensor.data_offset + tensor.n_bytes,
        )
        for tensor in tensors
    }


@functools.lru_cache(maxsize=1024)
def _size_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    bits = re.search(r"\d+", dtype)  # BF16, F8_E4M3; only BOOL has no number
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


def _fault(path: Path, error: Exception) -> str:
    """The library refuses a file without saying what became of it."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                return "is a Git LFS pointer (run `git lfs pull`)"
            if "invalid shape" in str(error):
                return "has a tensor whose size does not match its shape"
            if "not fully covered" not in str(error):
                return _UNREADABLE
            # The header itself was found sound, and only it knows how long the file should be.
            header = json.loads(file.read(int.from_bytes(start, "little")))
            header.pop("__metadata__", None)
            whole = file.tell() + max(entry["data_offsets"][1] for entry in header.values())
        size = path.stat().st_size
    except (OSError, ValueError):
        return _UNREADABLE
    if size > whole:
        return f"has {size - whole:,} bytes after its last tensor"
    return f"has {size:,} of its {whole:,} bytes"
