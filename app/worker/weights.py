"""A part's tensors under the names that its class uses. They are views of mapped files."""

import math
import mmap
import warnings
from collections import ChainMap
from pathlib import Path
from typing import Any

import torch

from app.checkpoints import Part
from app.checkpoints.headers import read_entries
from app.checkpoints.sources import incomplete
from app.errors import ModelError
from app.families import FAMILIES
from app.worker.families import Tensors, half_of

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
# Published files hold these models inside a larger one.
_OUTER_PREFIXES = {"CLIPTextModel": "text_model.", "Qwen3Model": "model."}


def read(name: str, part: Part, model: Any) -> Tensors:
    assert part.source is not None
    tensors: Tensors = {}
    for file in part.files:
        tensors |= _mapped(part.source.path(file), part.source.name)
    if part.single_file:
        try:
            tensors = _converted(part.class_name, tensors, model)
        except KeyError as error:
            raise ModelError(
                f"{part.source.name} lacks the tensor {error} that its base model's {name} has. "
                "Give a base of the same architecture."
            ) from None
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(tensors)
    if prefix := _OUTER_PREFIXES.get(part.class_name):
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    return tensors


def _mapped(path: Path, owner: str) -> Tensors:
    """Read-only. safetensors maps copy-on-write, which a host smaller than the file refuses."""
    entries, tensors = read_entries(path, owner), {}
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for key, entry in entries.items():
        dtype, count = _DTYPES.get(entry.dtype), math.prod(entry.shape)
        if dtype is None or count == 0:
            continue  # no weight is like this; one that is needed is reported as missing
        if entry.end - entry.start != count * dtype.itemsize:
            raise incomplete(owner, f"the size of {key} in {path.name} does not match its shape")
        with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
            flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=entry.start)
        tensors[key] = flat.view(entry.shape)
    return tensors


def _converted(class_name: str, tensors: Tensors, model: Any) -> Tensors:
    converters = ChainMap(*(dict(half_of(family).CONVERTERS) for family in FAMILIES))
    return converters[class_name](tensors, model)
