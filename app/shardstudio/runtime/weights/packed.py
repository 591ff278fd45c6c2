"""Quantised weights as their file has them, and a layer that unpacks one for each call.

Each row of a matrix is a run of bytes, so a packed weight is cut and streamed as a plain one is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import gguf
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from torch import nn
from torch.overrides import TorchFunctionMode

from shardstudio.checkpoints.formats.packing import UNPACKED_AT_ONCE
from shardstudio.checkpoints.formats.stored import NF4

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Packed:
    """``tensors`` has the bytes as data, and perhaps scales, and NF4's table of values."""

    form: str | torch.dtype  # the name of a quantisation, or the dtype of each value
    shape: torch.Size
    tensors: Tensors

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """Columns must be whole blocks."""
        whole = self.shape[dim]

        def part(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name == "table" or (dim and tensor.shape[1] == 1):  # one scale for a whole row
                return tensor
            size = tensor.shape[dim]
            assert not (start * size % whole or length * size % whole), "a block is cut"
            return tensor.narrow(dim, start * size // whole, length * size // whole)

        shape = torch.Size(length if d == dim else n for d, n in enumerate(self.shape))
        return replace(self, shape=shape, tensors={n: part(n, t) for n, t in self.tensors.items()})

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, tensors={name: move(t) for name, t in self.tensors.items()})

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        data, scales = self.tensors["data"], self.tensors.get("scales")
        if isinstance(self.form, torch.dtype):
            values = data.view(self.form).to(dtype, copy=scales is not None)
            return (values if scales is None else values.mul_(scales)).view(self.shape)
        values = torch.empty((len(data), self.shape[1:].numel()), dtype=dtype, device=data.device)
        step = max(1, UNPACKED_AT_ONCE // values.shape[1])
        for start in range(0, len(data), step):
            rows = slice(start, start + step)
            if scales is not None and self.form == NF4:
                part = _from_nf4(data[rows], scales[rows], self.tensors["table"])
            else:
                part = _from_gguf(self.form, data[rows], dtype)
            values[rows] = part.view(-1, values.shape[1])
            del part  # before the next is made
        return values.view(self.shape)


Values = torch.Tensor | Packed


def joined_rows(parts: Sequence[Values]) -> Values:
    first = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Packed):
        return torch.cat([part for part in parts if isinstance(part, torch.Tensor)])
    own = [part.tensors for part in parts if isinstance(part, Packed)]
    tensors = {n: t if n == "table" else torch.cat([o[n] for o in own]) for n, t in own[0].items()}
    return Packed(first.form, torch.Size((len(tensors["data"]), *first.shape[1:])), tensors)


def as_packed(values: Values) -> Packed:
    if isinstance(values, Packed):
        return values
    return Packed(values.dtype, values.shape, {"data": values.view(torch.uint8)})


def _from_gguf(form: str, data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    kind = gguf.GGMLQuantizationType[form]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # Its scales are float16, which bfloat16 would round.
    exact = torch.float32 if dtype == torch.float32 else torch.float16
    with _ShiftsOnCard():
        return dequantize_functions[kind](data.reshape(-1, block_bytes), block, block_bytes, exact)


class _ShiftsOnCard(TorchFunctionMode):
    """diffusers uploads its bit shifts, such as [0, 4], in each call, which waits for the card."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "tensor":
            (values,) = args
            steps = values[0], values[-1] + 1, values[1] - values[0]
            if values == list(range(*steps)):
                func, args = torch.arange, steps
        return func(*args, **(kwargs or {}))


def _from_nf4(data: torch.Tensor, scales: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """diffusers leaves this to bitsandbytes, whose kernels take no slice of a weight."""
    pairs = table.view(256, 2).index_select(0, data.flatten().int())
    return pairs.view(*scales.shape, -1).mul_(scales.unsqueeze(-1))


class PackedLinear(nn.Module):
    bias: torch.Tensor | None
    weight = None  # T5 would cast its input to the dtype of a tensor here

    def __init__(self, layer: nn.Linear, form: str | torch.dtype, dtype: torch.dtype) -> None:
        """It takes the layer's bias. The loader adds the packed tensors, as parameters."""
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.form, self.dtype = form, dtype
        self.register_parameter("bias", layer.bias)

    def wide_weight(self, columns: int) -> torch.Tensor:
        tensors = {n: t for n, t in self._parameters.items() if n != "bias" and t is not None}
        shape = torch.Size((len(tensors["data"]), columns))
        return Packed(self.form, shape, tensors).unpacked(self.dtype)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self.wide_weight(inputs.shape[-1])
        return nn.functional.linear(inputs.to(self.dtype), weight, self.bias)
