"""A part's weights under the names that its class uses. They are views of mapped files."""

import mmap
import pkgutil
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.files.headers import Entry
from shardstudio.checkpoints.files.locate import Location, locate
from shardstudio.checkpoints.formats import Stored
from shardstudio.checkpoints.formats.stored import read_stored
from shardstudio.models.shapes import Shapes
from shardstudio.runtime.weights.packed import Packed, Values, joined_rows

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class MappedFile:
    """Read-only. safetensors maps copy-on-write, which a host smaller than the file refuses."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def tensor(self, entry: Entry) -> torch.Tensor:
        return self._flat(entry, _DTYPES[entry.dtype]).view(entry.shape)

    def values(self, weight: Stored) -> Values:
        half = pkgutil.resolve_name(f"{__package__}.{weight.format.half}")
        name = weight.data.dtype
        dtype = _DTYPES[name] if weight.format.is_native else _DTYPES.get(name, torch.uint8)
        extras = {role: self.tensor(entry) for role, entry in weight.extras.items()}
        return half.read(weight, self._flat(weight.data, dtype), extras)

    def _flat(self, entry: Entry, dtype: torch.dtype) -> torch.Tensor:
        count = (entry.end - entry.start) // dtype.itemsize
        # Not for this call alone, since ranks that are threads load at once.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=entry.start)


class Weights:
    """Raises ModelError at once if the files lack a weight of the layout."""

    def __init__(self, part: Part, layout: Shapes) -> None:
        assert part.source is not None
        self._layout, self._stored = layout, {}
        for path in map(part.source.path, part.files):
            own, file = read_stored(path, part.name), MappedFile(path)
            for key in (key for key in own if key.startswith(part.prefix)):
                self._stored[key.removeprefix(part.prefix)] = file, own[key]
        shapes = {key: weight.shape for key, (_, weight) in self._stored.items()}
        self._locations = locate(part, layout, shapes)

    def __getitem__(self, key: str) -> Values:
        location = self._locations[key]
        file, weight = self._stored[location.key]
        values = _rows(file.values(weight), location)
        if isinstance(values, Packed):
            return replace(values, shape=torch.Size(self._layout[key]))
        return values.reshape(self._layout[key])


def _rows(values: Values, location: Location) -> Values:
    if location.transposed:
        values = (values.dequantise(torch.float32) if isinstance(values, Packed) else values).T
    if not location.rows:
        return values
    return joined_rows([values.narrow(0, rows.start, len(rows)) for rows in location.rows])


def layout_of(model: torch.nn.Module) -> Shapes:
    """Its weights, and the statistics that a file must hold too, such as those of klein's VAE."""
    keys: dict[torch.Tensor, str] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.dim():
            keys.setdefault(tensor, key)  # a tied weight has its first name
    return {key: tuple(tensor.shape) for tensor, key in keys.items()}
