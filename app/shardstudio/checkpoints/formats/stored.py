"""A file's weights as a model sees them: a quantised one with its true shape and its scales."""

import json
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
from cachetools import LRUCache, cached

from shardstudio.checkpoints.files.headers import Entry, read_entries, read_metadata
from shardstudio.checkpoints.files.unsupported import quantisation_refusal
from shardstudio.checkpoints.files.versions import version_of
from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.errors import ModelError

FP8, SCALED_FP8, NF4, NVFP4 = "fp8", "scaled fp8", "NF4", "NVFP4"
# Those for which diffusers has a dequantiser.
GGUF_FORMS = (
    *("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"),
    *("IQ4_NL", "IQ4_XS"),
)
_NF4_TABLE = 512  # the two values of each byte
_FLOATS = ("F64", "F32", "F16", "BF16")
_SCALES = (".scale_weight", ".weight_scale")
_BNB_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_BNB_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# Scales of activations serve fp8 arithmetic, and the layers compute in 16 bits.
_UNUSED = (".scale_input", ".input_scale", ".comfy_quant")
_OTHER_SCHEMES = {
    ".weight_scale_inv": "fp8 with a scale for each block",
    ".qweight": "SVDQuant (Nunchaku), AWQ or GPTQ",
    ".SCB": "bitsandbytes int8",
    "._data": "quanto",
}
_NVFP4_SCALE, _NVFP4_BLOCK = ".weight_scale_2", 16
NVFP4_TILE = 128, 4  # its blocks' scales are stored in tiles of so many rows and columns
_OTHER_NVFP4 = "NVFP4 in another layout than ComfyUI's"
_MOST_JSON_BYTES = 4096
# What torch.compile, distributed training and checkpointing add to the names of a saved model.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module)\.")


class _Unsupported(Exception):
    """Its text names a quantisation."""


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    data: Entry
    form: str | None = None  # None for a plain tensor
    block: int = 1  # columns that are quantised together
    extras: Mapping[str, Entry] = field(default_factory=dict)  # its scales, by role
    state: Mapping[str, Any] = field(default_factory=dict)  # bitsandbytes' own

    @property
    def size_bytes(self) -> int:
        """On a card, where its scales are float32."""
        size_bytes = self.data.end - self.data.start
        if self.form in (NF4, NVFP4):
            return size_bytes + 4 * (math.prod(self.shape) // self.block + _NF4_TABLE)
        return size_bytes + 4 * self.shape[0] if self.form == SCALED_FP8 else size_bytes


def read_stored(path: Path, owner: str | None = None) -> Mapping[str, Stored]:
    try:
        found = path.stat()
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}.") from None
    return _read(path, owner, version_of(found))


@cached(LRUCache(32), key=lambda path, _, version: (path, version), lock=threading.Lock())
def _read(path: Path, owner: str | None, version: object) -> Mapping[str, Stored]:
    entries = {_WRAPPERS.sub("", key): entry for key, entry in read_entries(path, owner).items()}
    try:
        return _weights(path, entries)
    except _Unsupported as scheme:
        shapes = {key: entry.shape for key, entry in entries.items()}
        raise quantisation_refusal(path.name, shapes, str(scheme)) from None


def _weights(path: Path, entries: Mapping[str, Entry]) -> dict[str, Stored]:
    for suffix, scheme in _OTHER_SCHEMES.items():
        if any(key.endswith(suffix) for key in entries):
            raise _Unsupported(scheme)
    companions = (*_SCALES, _NVFP4_SCALE, *_BNB_STATES, *_UNUSED, *(f".{n}" for n in _BNB_TENSORS))
    weights = [key for key in entries if not key.endswith(companions)]
    for key in (key for key in weights if "scale" in key.rpartition(".")[2]):
        layer = key.rpartition(".")[0].removesuffix(".weight")
        if (scaled := entries.get(f"{layer}.weight")) and scaled.dtype.startswith("F8"):
            raise _Unsupported(f"fp8 with scales of an unknown kind, such as {key}")
        if layer + _NVFP4_SCALE in entries:
            raise _Unsupported(f"NVFP4 with scales of an unknown kind, such as {key}")
    stored = {key: _stored(path, key, entries) for key in weights}
    if any(weight.form for weight in stored.values()):
        _check_markers(path, entries)
    return stored


def _check_markers(path: Path, entries: Mapping[str, Entry]) -> None:
    """ComfyUI's files say how each layer is kept. Values that are kept otherwise draw noise."""
    markers = [entry for key, entry in entries.items() if key.endswith(".comfy_quant")]
    text = read_metadata(path).get("_quantization_metadata", "")
    text += b"".join(_small_tensors(path, markers)).decode(errors="replace")
    if re.search(r'"convrot":\s*true', text):
        raise _Unsupported("rotated values (convrot)")
    nvfp4 = [key.removesuffix(_NVFP4_SCALE) for key in entries if key.endswith(_NVFP4_SCALE)]
    # NVIDIA's own tool gives the same names, with the values and scales in another order.
    if not text and any(f"{layer}.input_scale" in entries for layer in nvfp4):
        raise _Unsupported(_OTHER_NVFP4)


def _small_tensors(path: Path, entries: Iterable[Entry]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for entry in entries:
            file.seek(entry.start)
            yield file.read(min(entry.end - entry.start, _MOST_JSON_BYTES))


def _stored(path: Path, key: str, entries: Mapping[str, Entry]) -> Stored:
    entry = entries[key]
    if entry.dtype in GGUF_FORMS:
        block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
        return Stored(entry.shape, entry, entry.dtype, block)
    if path.suffix.lower() == ".gguf" and entry.dtype not in (*_FLOATS, "I32", "I64"):
        raise _Unsupported(f"GGUF's {entry.dtype}")
    for suffix in _BNB_STATES:
        if key + suffix in entries:
            return _bitsandbytes(path, key, entries[key + suffix], entries)
    layer = key.removesuffix(".weight")
    scales = [entries[layer + end] for end in _SCALES if layer != key and layer + end in entries]
    if layer != key and layer + _NVFP4_SCALE in entries:
        return _nvfp4(entry, scales, entries[layer + _NVFP4_SCALE])
    if not scales:
        if layer != key and entry.dtype[0] in "IU":
            raise _Unsupported("integers of an unknown scheme")
        return Stored(entry.shape, entry, FP8 if entry.dtype.startswith("F8") else None)
    if entry.dtype[0] in "IU":
        raise _Unsupported("int8" if entry.dtype == "I8" else "scaled integers")
    if not entry.shape:
        raise _Unsupported(f"fp8 with scales of an unknown kind, such as those of {key}")
    if scales[0].shape[1:] not in ((), (1,)) or math.prod(scales[0].shape) not in (
        1,
        *entry.shape[:1],
    ):
        raise _Unsupported("fp8 with a scale for each block (MXFP8)")
    return Stored(entry.shape, entry, SCALED_FP8, extras={"scales": scales[0]})


def _nvfp4(entry: Entry, scales: list[Entry], overall: Entry) -> Stored:
    """Two values a byte, an fp8 scale for each block of them, and one scale for all."""
    if entry.dtype != "U8" or len(entry.shape) != 2 or not scales:
        raise _Unsupported(_OTHER_NVFP4)
    rows, columns = entry.shape[0], 2 * entry.shape[1]
    sides = zip((rows, columns // _NVFP4_BLOCK), NVFP4_TILE, strict=True)
    is_whole = (
        columns % _NVFP4_BLOCK == 0
        and scales[0].shape == tuple(math.ceil(side / tile) * tile for side, tile in sides)
        and scales[0].dtype in ("F8_E4M3", "U8")
        and math.prod(overall.shape) == 1
    )
    if not is_whole:
        raise _Unsupported(_OTHER_NVFP4)
    extras = {"scales": scales[0], "overall": overall}
    return Stored((rows, columns), entry, NVFP4, _NVFP4_BLOCK, extras)


def _bitsandbytes(path: Path, key: str, state_entry: Entry, entries: Mapping[str, Entry]) -> Stored:
    """Its shape is not in the header, but in a small tensor that holds JSON."""
    entry = entries[key]
    extras = {name: entries[f"{key}.{name}"] for name in _BNB_TENSORS if f"{key}.{name}" in entries}
    (text,) = _small_tensors(path, [state_entry])
    try:
        state = json.loads(text)
        (rows, columns), block = map(int, state["shape"]), int(state["blocksize"])
        is_whole = (
            rows * columns == 2 * (entry.end - entry.start)
            and extras["absmax"].shape == (math.ceil(rows * columns / block),)
            and extras["quant_map"].shape == (16,)
            and (extras["absmax"].dtype == "U8") == (len(extras) == len(_BNB_TENSORS))
        )
    except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        is_whole = False
    if not is_whole:
        raise incomplete(path.name, f"it is an NF4 file, but {key} has no valid NF4 scales")
    return Stored((rows, columns), entry, NF4, block, extras, state)
