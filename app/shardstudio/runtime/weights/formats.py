"""The torch half of each format in ``shardstudio.checkpoints.formats``."""

from typing import Any, Self

import gguf
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from torch.overrides import TorchFunctionMode

from shardstudio.checkpoints.formats import SCALE_TILE, Stored
from shardstudio.checkpoints.formats.quantised import UNPACKED_AT_ONCE
from shardstudio.runtime.weights.packed import Packed, Tensors, Values

_FP4_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # the highest of the four bits is the sign
_EXPONENT_BIAS = 127


class Native(Packed):
    """Plain or fp8. Its ``kind`` is its dtype."""

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        return data.view(weight.shape)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """As bytes, so that it is not cast on its way to a card."""
        return cls(tensor.shape, {"data": tensor.view(torch.uint8)}, tensor.dtype)

    def dequantise(self, dtype: torch.dtype) -> torch.Tensor:
        return self.tensors["data"].view(self.kind).to(dtype)


class ScaledFp8(Packed):
    """Its ``kind`` is its dtype."""

    whole_rows = ("scales",)

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        return cls(torch.Size(weight.shape), scaled_rows(weight, data, extras), data.dtype)

    def dequantise(self, dtype: torch.dtype) -> torch.Tensor:
        values = self.tensors["data"].view(self.kind).to(dtype, copy=True)
        return values.mul_(self.tensors["scales"]).view(self.shape)


class InParts(Packed):
    """Is dequantised a few rows at a time, which bounds the tensors in between."""

    def dequantise(self, dtype: torch.dtype) -> torch.Tensor:
        data = self.tensors["data"]
        values = torch.empty((len(data), self.shape[1:].numel()), dtype=dtype, device=data.device)
        step = max(1, UNPACKED_AT_ONCE // values.shape[1])
        for start in range(0, len(data), step):
            rows = slice(start, start + step)
            values[rows] = self._values(rows, dtype).view(-1, values.shape[1])
        return values.view(self.shape)

    def _values(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError


class Gguf(InParts):
    """Its ``kind`` is the name of its type."""

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        shape, kind = torch.Size(weight.shape), weight.format.name
        if len(shape) > 1 and shape[1:].numel() % weight.block == 0:
            return cls(shape, {"data": _byte_rows(weight, data)}, kind)
        # Its blocks run on from row to row, so it cannot be cut.
        as_row = cls(torch.Size((1, shape.numel())), {"data": data[None]}, kind)
        return as_row.dequantise(torch.float32).view(shape)

    def _values(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType[self.kind]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = self.tensors["data"][rows].reshape(-1, block_bytes)
        # Its scales are float16, which bfloat16 would round.
        exact = torch.float32 if dtype == torch.float32 else torch.float16
        with _ShiftsOnCard():
            return dequantize_functions[kind](blocks, block, block_bytes, exact)


class _ShiftsOnCard(TorchFunctionMode):
    """diffusers uploads its bit shifts, such as [0, 4], in each call, which waits for the card."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "tensor":
            (values,) = args
            steps = values[0], values[-1] + 1, values[1] - values[0]
            if values == list(range(*steps)):
                func, args = torch.arange, steps
        return func(*args, **(kwargs or {}))


class Nf4(InParts):
    """diffusers leaves this to bitsandbytes, whose kernels take no slice of a weight."""

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        scales, table = extras["absmax"], _table(extras["quant_map"].float())
        if "nested_absmax" in extras:  # the scales are quantised in their turn
            outer = extras["nested_absmax"].repeat_interleave(weight.state["nested_blocksize"])
            scales = extras["nested_quant_map"][scales.int()] * outer[: len(scales)]
            scales += weight.state["nested_offset"]
        (rows, columns), data = weight.shape, data.view(torch.uint8)
        if columns % weight.block:  # its blocks run on from row to row, so it cannot be cut
            each = scales.float().repeat_interleave(weight.block)[: rows * columns]
            return (table.view(256, 2)[data.int()].flatten() * each).view(rows, columns)
        tensors = {"data": data.view(rows, -1), "scales": scales.float().view(rows, -1)}
        return cls(torch.Size(weight.shape), tensors | {"table": table})

    def _values(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        data, scales = self.tensors["data"][rows], self.tensors["scales"][rows]
        pairs = self.tensors["table"].view(256, 2).index_select(0, data.flatten().int())
        return pairs.view(*scales.shape, -1).mul_(scales.unsqueeze(-1))


class Nvfp4(Nf4):
    """It is dequantised as NF4 is, with other values in the table."""

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        scales = _untiled(extras["scales"], weight).view(torch.float8_e4m3fn).float()
        overall = extras["overall"].float().reshape(())
        code = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
        tensors = {
            "data": _byte_rows(weight, data),
            "scales": scales * overall,
            "table": _table(code),
        }
        return cls(torch.Size(weight.shape), tensors)


class Mxfp8(InParts):
    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        tensors = {"data": _byte_rows(weight, data), "scales": _untiled(extras["scales"], weight)}
        return cls(torch.Size(weight.shape), tensors)

    def _values(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        scales = torch.exp2(self.tensors["scales"][rows].float() - _EXPONENT_BIAS)
        values = self.tensors["data"][rows].view(torch.float8_e4m3fn).float()
        return values.view(*scales.shape, -1).mul_(scales.unsqueeze(-1))


def _untiled(scales: torch.Tensor, weight: Stored) -> torch.Tensor:
    """As bytes. cuBLAS wants tile after tile, and in a tile the rows 0, 32, 64, 96, 1, 33, ..."""
    (rows, columns), (height, width) = scales.shape, SCALE_TILE
    tiles = scales.view(torch.uint8).view(rows // height, columns // width, 32, height // 32, width)
    padded = tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)
    return padded[: weight.shape[0], : weight.shape[1] // weight.block].contiguous()


def _table(code: torch.Tensor) -> torch.Tensor:
    """The two values of each byte, that of the high half first."""
    return torch.cartesian_prod(code, code).flatten()


def scaled_rows(weight: Stored, data: torch.Tensor, extras: Tensors) -> Tensors:
    scales = extras["scales"].float().reshape(-1, 1).expand(weight.shape[0], 1)
    return {"data": _byte_rows(weight, data), "scales": scales}


def _byte_rows(weight: Stored, data: torch.Tensor) -> torch.Tensor:
    return data.view(torch.uint8).view(weight.shape[0], -1)
