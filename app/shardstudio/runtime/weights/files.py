"""A part's weights under the names that its class uses. They are views of mapped files."""

import mmap
import warnings
from pathlib import Path

import torch

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.files.headers import Entry
from shardstudio.checkpoints.files.locate import Location, locate
from shardstudio.checkpoints.formats.stored import (
    FP8,
    NF4,
    NVFP4,
    NVFP4_TILE,
    SCALED_FP8,
    Stored,
    read_stored,
)
from shardstudio.models.family import Shapes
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
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_FP4_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # the highest of the four bits is the sign


class MappedFile:
    """Read-only. safetensors maps copy-on-write, which a host smaller than the file refuses."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def tensor(self, entry: Entry) -> torch.Tensor:
        return self._flat(entry, _DTYPES[entry.dtype]).view(entry.shape)

    def values(self, weight: Stored) -> Values:
        if weight.form in (None, FP8):
            return self.tensor(weight.data)
        shape, rows = torch.Size(weight.shape), weight.shape[0]
        data = self._flat(weight.data, torch.uint8)
        if weight.form == NF4:
            return self._nf4(weight, data)
        if weight.form == NVFP4:
            return self._nvfp4(weight, data)
        if weight.form == SCALED_FP8:
            scales = self.tensor(weight.extras["scales"]).float().reshape(-1, 1).expand(rows, 1)
            tensors = {"data": data.view(rows, -1), "scales": scales}
            return Packed(_DTYPES[weight.data.dtype], shape, tensors)
        if len(shape) > 1:
            return Packed(str(weight.form), shape, {"data": data.view(rows, -1)})
        vector = Packed(str(weight.form), torch.Size((1, rows)), {"data": data[None]})
        return vector.unpacked(torch.float32)[0]

    def _nf4(self, weight: Stored, data: torch.Tensor) -> Values:
        extras = {name: self.tensor(entry) for name, entry in weight.extras.items()}
        scales, code = extras["absmax"], extras["quant_map"].float()
        if "nested_absmax" in extras:  # the scales are quantised in their turn
            outer = extras["nested_absmax"].repeat_interleave(weight.state["nested_blocksize"])
            scales = extras["nested_quant_map"][scales.int()] * outer[: len(scales)]
            scales += weight.state["nested_offset"]
        table = torch.cartesian_prod(code, code).flatten()  # by byte, the high half first
        rows, columns = weight.shape
        if columns % weight.block:  # its blocks run on from row to row, so it cannot be cut
            each = scales.float().repeat_interleave(weight.block)[: rows * columns]
            return (table.view(256, 2)[data.int()].flatten() * each).view(rows, columns)
        tensors = {"data": data.view(rows, -1), "scales": scales.float().view(rows, -1)}
        return Packed(NF4, torch.Size(weight.shape), tensors | {"table": table})

    def _nvfp4(self, weight: Stored, data: torch.Tensor) -> Values:
        """It unpacks as NF4 does, with other values in the table."""
        (rows, columns), (height, width) = weight.shape, NVFP4_TILE
        padded_rows, padded_columns = weight.extras["scales"].shape
        scales = self._flat(weight.extras["scales"], torch.float8_e4m3fn).float()
        # As cuBLAS wants them: tile after tile, and in a tile the rows 0, 32, 64, 96, 1, 33, ...
        tiles = scales.view(padded_rows // height, padded_columns // width, 32, height // 32, width)
        scales = tiles.permute(0, 3, 2, 1, 4).reshape(padded_rows, padded_columns)
        overall = self.tensor(weight.extras["overall"]).float().reshape(())
        code = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
        tensors = {
            "data": data.view(rows, -1),
            "scales": scales[:rows, : columns // weight.block] * overall,
            "table": torch.cartesian_prod(code, code).flatten(),
        }
        return Packed(NF4, torch.Size(weight.shape), tensors)

    def _flat(self, entry: Entry, dtype: torch.dtype) -> torch.Tensor:
        count = (entry.end - entry.start) // dtype.itemsize
        with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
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
            return Packed(values.form, torch.Size(self._layout[key]), values.tensors)
        return values.reshape(self._layout[key])


def _rows(values: Values, location: Location) -> Values:
    if location.transposed:
        values = (values.unpacked(torch.float32) if isinstance(values, Packed) else values).T
    return joined_rows([values.narrow(0, rows.start, len(rows)) for rows in location.rows])


def layout_of(model: torch.nn.Module) -> Shapes:
    """Its weights, and the statistics that a file must hold too, such as those of klein's VAE."""
    keys: dict[torch.Tensor, str] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.dim():
            keys.setdefault(tensor, key)  # a tied weight has its first name
    return {key: tuple(tensor.shape) for tensor, key in keys.items()}
