"""What a safetensors or GGUF file holds, without its weights, and whether it is whole."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gguf
import numpy as np
from pydantic import Field, TypeAdapter

from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.errors import ModelError
from shardstudio.requests.tasks import WEIGHT_SUFFIXES

_UNREADABLE = "has no readable safetensors header"
_MOST_SIDES = 5
_MOST_HEADER_BYTES = 10**8  # the format's own limit
_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}
_Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


@dataclass
class _Tensor:
    dtype: Annotated[str, Field(pattern=f"^({'|'.join(_BITS)})$")]
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


_HEADER, _TENSORS = TypeAdapter(dict[str, Any]), TypeAdapter(dict[str, _Tensor])
_NOTES = TypeAdapter[dict[str, str] | None](dict[str, str] | None)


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
    return _safetensors_header(path, owner or path.name)[0]


def read_metadata(path: Path) -> dict[str, str]:
    """The notes that a trainer or a converter has left in a whole safetensors file."""
    return {} if path.suffix.lower() == ".gguf" else _safetensors_header(path, path.name)[1]


def _safetensors_header(path: Path, owner: str) -> tuple[dict[str, Entry], dict[str, str]]:
    """The library would map the file copy-on-write, for which Windows commits its whole size."""

    def damaged(fault: str) -> ModelError:
        return incomplete(owner, f"{path.name} {fault}")

    try:
        with path.open("rb") as file:
            if (opening := file.read(8)) == b"version ":
                raise damaged("is a Git LFS pointer (run `git lfs pull`)")
            if (length := int.from_bytes(opening, "little")) > _MOST_HEADER_BYTES:
                raise damaged(_UNREADABLE)
            header = _HEADER.validate_json(file.read(length))
        file_bytes = path.stat().st_size
        notes = _NOTES.validate_python(header.pop("__metadata__", None)) or {}
        tensors = _TENSORS.validate_python(header)
    except (OSError, ValueError):
        raise damaged(_UNREADABLE) from None
    entries, end = {}, 8 + length
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        entry = Entry(tensor.dtype, tensor.shape, *(8 + length + n for n in tensor.data_offsets))
        if entry.start != end:
            raise damaged(_UNREADABLE)
        if 8 * (entry.end - entry.start) != math.prod(entry.shape) * _BITS[entry.dtype]:
            raise damaged("has a tensor whose size does not match its shape")
        entries[key], end = entry, entry.end
    if not entries:
        raise damaged(_UNREADABLE)
    if file_bytes > end:
        raise damaged(f"has {file_bytes - end:,} bytes after its last tensor")
    if file_bytes < end:
        raise damaged(f"has {file_bytes:,} of its {end:,} bytes")
    return entries, notes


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
