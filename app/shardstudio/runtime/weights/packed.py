"""A quantised weight as its file has it, and a layer that computes with one.

Each row of a matrix is a run of bytes, so a packed weight is cut and streamed as a plain one is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import nn

from shardstudio.checkpoints.formats import Stored

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Packed:
    """A format's torch half is a subclass of this."""

    shape: torch.Size
    # "data" has the bytes. Each matrix has a row for each of the weight's, and a vector serves all.
    tensors: Tensors
    kind: Any = None  # whatever else the subclass must know

    whole_rows: ClassVar[tuple[str, ...]] = ()  # the matrices that have one value for each row

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> "Values":
        """From views of the file. ``data`` is flat, and in bytes where torch lacks its dtype."""
        raise NotImplementedError

    def dequantise(self, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """For a format with arithmetic of its own to replace."""
        return nn.functional.linear(inputs, self.dequantise(inputs.dtype), bias)

    def is_cut(self, name: str, dim: int) -> bool:
        """Whether a part of the weight has only a part of that tensor."""
        return self.tensors[name].dim() > 1 and not (dim and name in self.whole_rows)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """Columns must be whole blocks."""
        whole = self.shape[dim]

        def part(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if not self.is_cut(name, dim):
                return tensor
            size = tensor.shape[dim]
            assert not (start * size % whole or length * size % whole), "a block is cut"
            return tensor.narrow(dim, start * size // whole, length * size // whole)

        shape = torch.Size(length if d == dim else n for d, n in enumerate(self.shape))
        return replace(self, shape=shape, tensors={n: part(n, t) for n, t in self.tensors.items()})

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, tensors={name: move(t) for name, t in self.tensors.items()})


Values = torch.Tensor | Packed


def dequantised(values: Values, dtype: torch.dtype) -> torch.Tensor:
    return values.dequantise(dtype) if isinstance(values, Packed) else values.to(dtype)


def joined_rows(parts: Sequence[Any]) -> Values:
    first = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Packed):
        return torch.cat(list(parts))
    tensors = {
        name: torch.cat([part.tensors[name] for part in parts]) if first.is_cut(name, 0) else tensor
        for name, tensor in first.tensors.items()
    }
    shape = torch.Size((len(tensors["data"]), *first.shape[1:]))
    return replace(first, shape=shape, tensors=tensors)


class PackedLinear(nn.Module):
    bias: torch.Tensor | None
    weight = None  # T5 would cast its input to the dtype of a tensor here

    def __init__(self, layer: nn.Linear, like: Packed, dtype: torch.dtype) -> None:
        """It takes the layer's bias. The loader adds the packed tensors, as parameters."""
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.format, self.kind, self.dtype = type(like), like.kind, dtype
        self.register_parameter("bias", layer.bias)

    def packed(self, columns: int) -> Packed:
        """Made for each call, as streaming swaps the parameters."""
        tensors = {n: t for n, t in self._parameters.items() if n != "bias" and t is not None}
        return self.format(torch.Size((len(tensors["data"]), columns)), tensors, self.kind)

    @property
    def device(self) -> torch.device:
        """The host, if it is streamed."""
        return next(t.device for n, t in self._parameters.items() if n != "bias" and t is not None)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.packed(inputs.shape[-1]).linear(inputs.to(self.dtype), self.bias)
