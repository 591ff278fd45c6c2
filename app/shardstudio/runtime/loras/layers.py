"""A layer's LoRA updates, and how it computes with them.

A plain LoRA runs beside the layer. Any other would double the layer's arithmetic that way, so it is
merged into a copy of the weight for each call. An int8 weight is merged once, in ``merging``.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardstudio.runtime.parallel.tensor import Ranges
from shardstudio.runtime.weights.packed import PackedLinear


class Region(NamedTuple):
    """The part of an update that one layer, or one rank's share of it, takes."""

    rows: Ranges
    columns: Ranges


def taken(tensor: torch.Tensor, ranges: Ranges, dim: int) -> torch.Tensor:
    parts = [tensor.narrow(dim, own.start, len(own)) for own in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class Delta(nn.Module):
    """One update of one layer. Its tensors are parameters, so they stream with the layer."""

    factors: Any
    gain: torch.Tensor | None

    def __init__(self, factors: Sequence[Sequence[torch.Tensor]], scale: float) -> None:
        """Each factor is a matrix, or two whose product it is. They multiply element by element."""
        super().__init__()
        self.factors = nn.ModuleList(nn.ParameterList(map(_fixed, own)) for own in factors)
        self.scale, self.strength = scale, 1.0
        self.register_parameter("gain", None)  # DoRA's: what each channel is multiplied by, less 1

    @property
    def runs_beside(self) -> bool:
        return self.gain is None and [len(own) for own in self.factors] == [2]

    def weigh(self, strengths: Sequence[float]) -> None:
        (self.strength,) = strengths

    def matrix(self) -> torch.Tensor:
        """Without its scale. A kernel is part of the columns."""
        # In place, as only LoHa has a second factor, and its first is a product.
        return functools.reduce(torch.Tensor.mul_, map(_product, self.factors))

    def add_to(self, merged: torch.Tensor, weight: torch.Tensor) -> None:
        matrix = self.matrix()
        columns = slice(matrix.shape[1])  # an inpainting model's first layer has more
        if self.gain is None:
            merged[:, columns].add_(matrix, alpha=self.strength * self.scale)
            return
        merged[:, columns].addcmul_(weight[:, columns], self.gain, value=self.strength)
        merged[:, columns].addcmul_(matrix, self.gain + 1, value=self.strength * self.scale)


class KroneckerDelta(Delta):
    """LoKr. Its two matrices stay whole, since a row of the product has a row of each."""

    def __init__(self, outer: torch.Tensor, inner: torch.Tensor, scale: float, region: Region):
        super().__init__([[outer], [inner]], scale)
        self.region = region

    def matrix(self) -> torch.Tensor:
        outer, inner = map(_product, self.factors)
        rows, columns = (
            torch.cat([torch.arange(own.start, own.stop, device=inner.device) for own in ranges])
            for ranges in self.region
        )
        height, width = inner.shape
        matrix = outer[rows[:, None] // height, columns // width]
        return matrix.mul_(inner[rows[:, None] % height, columns % width])


class Stacked(Delta):
    """Several plain LoRAs as one, so that a layer's inputs and outputs are passed over once."""

    by_rank: torch.Tensor

    def __init__(self, deltas: Sequence[Delta]) -> None:
        ups, downs = zip(*(delta.factors[0] for delta in deltas), strict=True)
        super().__init__([[torch.cat(ups, dim=1), torch.cat(downs)]], 1.0)
        self._parts = [(len(down), delta.scale) for down, delta in zip(downs, deltas, strict=True)]
        self.register_parameter("by_rank", None)

    def weigh(self, strengths: Sequence[float]) -> None:
        pairs = zip(self._parts, strengths, strict=True)
        by_rank = [scale * strength for (rank, scale), strength in pairs for _ in range(rank)]
        self.by_rank = _fixed(torch.tensor(by_rank).to(self.factors[0][0].device))
        self.strength = float(any(strengths))


def attach(layer: nn.Module, delta: Delta) -> None:
    """In place of ``forward``, so that all hooks, such as a sum between ranks, stay outside."""
    if not hasattr(layer, "lora_deltas"):
        layer.lora_deltas = nn.ModuleList()
        layer.forward = functools.partial(_forward, layer)
    layer.lora_deltas.append(delta)  # type: ignore[union-attr,operator]


def detach(layer: nn.Module) -> None:
    if hasattr(layer, "lora_deltas"):
        del layer.lora_deltas, layer.forward


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    dtype = layer.dtype if isinstance(layer, PackedLinear) else layer.weight.dtype
    inputs = inputs.to(dtype)
    deltas = [delta for delta in layer.lora_deltas if delta.strength]
    is_convolution = isinstance(layer, nn.Conv2d)
    apply = layer._conv_forward if is_convolution else nn.functional.linear
    if to_merge := [delta for delta in deltas if not delta.runs_beside]:
        outputs = apply(inputs, _merged(layer, inputs, to_merge), layer.bias).contiguous()
    else:
        outputs = type(layer).forward(layer, inputs).contiguous()
    for delta in (delta for delta in deltas if delta.runs_beside):
        (up, down), scale = delta.factors[0], delta.strength * delta.scale
        # In place, since a second tensor of the outputs' size would be a block's peak.
        if is_convolution:
            narrow = apply(inputs, down.view(-1, *layer.weight.shape[1:]), None).flatten(2)
            outputs.flatten(2).baddbmm_(up.expand(len(narrow), -1, -1), narrow, alpha=scale)
        else:
            narrow = apply(inputs, down).reshape(-1, len(down))
            if isinstance(delta, Stacked):
                narrow.mul_(delta.by_rank)
            outputs.view(-1, len(up)).addmm_(narrow, up.T, alpha=scale)
    return outputs


def _merged(layer: Any, inputs: torch.Tensor, deltas: Sequence[Delta]) -> torch.Tensor:
    weight = layer.weight
    if isinstance(layer, PackedLinear):
        weight = layer.packed(inputs.shape[-1]).dequantise(inputs.dtype)
    merged = weight.clone(memory_format=torch.contiguous_format)
    for delta in deltas:
        delta.add_to(merged.flatten(1), weight.flatten(1))
    return merged


def with_gains(delta: Delta, gains: torch.Tensor | None, region: Region, place: Any) -> Delta:
    """``gains`` are DoRA's, for the whole update: one row, or one column."""
    if gains is not None:
        is_by_column = len(gains) == 1 and gains.shape[1] > 1
        own = taken(gains, region.columns, 1) if is_by_column else taken(gains, region.rows, 0)
        delta.gain = _fixed(place(own))
    return delta


def _product(matrices: Any) -> torch.Tensor:
    return matrices[0] if len(matrices) == 1 else matrices[0] @ matrices[1]


def _fixed(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
