"""Weights that multiply in int8: from a file, or rounded from 16 bits on their card."""

from collections.abc import Callable, Iterator
from typing import Self

import torch

from shardstudio.checkpoints.formats import INT8, Stored
from shardstudio.checkpoints.formats.header import ROTATION_GROUPS, Recipe
from shardstudio.checkpoints.formats.quantised import ROUNDED_AT_ONCE
from shardstudio.runtime import kernels
from shardstudio.runtime.weights.formats import InParts, scaled_rows
from shardstudio.runtime.weights.packed import Tensors, Values

# The name of a streamed layer's 16-bit weight, if that stays in its file and is rounded on arrival.
UNROUNDED = "unrounded"
_LEVELS = 127
_DITHER_STEPS = 0.7548776662, 0.5698402910  # their multiples cover the unit square evenly


class Int8(InParts):
    """Its ``kind`` is its Recipe."""

    whole_rows = ("scales",)

    @classmethod
    def read(cls, weight: Stored, data: torch.Tensor, extras: Tensors) -> Values:
        tensors = scaled_rows(weight, data, extras)
        return cls(torch.Size(weight.shape), tensors, weight.state["recipe"])

    @classmethod
    def empty(cls, shape: torch.Size, device: torch.device, recipe: Recipe | None = None) -> Self:
        """Without a recipe, it is to be rotated in the largest groups that fill its rows."""
        group = next((size for size in ROTATION_GROUPS if shape[1] % size == 0), 0)
        tensors = {
            "data": torch.empty(shape, dtype=torch.uint8, device=device),
            "scales": torch.empty(shape[0], 1, dtype=torch.float32, device=device),
        }
        return cls(shape, tensors, recipe or Recipe(INT8.recipes[0], group))

    def fill(self, values_of: Callable[[range], torch.Tensor], *, dither: bool = False) -> Self:
        """``values_of`` gives some of the weight's rows, on the card that is to round them.

        Values that were int8 before need ``dither``, or a small change would round away.
        """
        for run in row_runs(self.shape):
            values = kernels.rotated(values_of(run).float(), self.kind.group)
            largest = torch.linalg.vector_norm(values, torch.inf, dim=1, keepdim=True)
            scales = largest.div_(_LEVELS).clamp_(min=1e-30)
            values = values / scales
            if dither:
                values.add_(_dither(run, values)).clamp_(-_LEVELS, _LEVELS)
            rows = slice(run.start, run.stop)
            self.tensors["data"][rows].copy_(values.round_().to(torch.int8).view(torch.uint8))
            self.tensors["scales"][rows].copy_(scales)
        return self

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        product = kernels.int8_linear.plain if self.kind.wants_unpacking else kernels.int8_linear
        weight = self.tensors["data"].view(torch.int8)
        return product(inputs, weight, self.tensors["scales"], bias, self.kind.group)

    def _values(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        values = self.tensors["data"][rows].view(torch.int8) * self.tensors["scales"][rows]
        return kernels.rotated(values, self.kind.group)


def rounded(weight: torch.Tensor) -> Int8:
    """Of a matrix that is on its card."""
    return Int8.empty(weight.shape, weight.device).fill(lambda run: weight[run.start : run.stop])


def row_runs(shape: torch.Size) -> Iterator[range]:
    rows, step = range(shape[0]), max(1, ROUNDED_AT_ONCE // shape[1])
    return (rows[start : start + step] for start in rows[::step])


def _dither(rows: range, like: torch.Tensor) -> torch.Tensor:
    """Between -0.5 and 0.5. It is not random, so that every card rounds alike."""
    down = torch.arange(rows.start, rows.stop, device=like.device) * _DITHER_STEPS[0]
    across = torch.arange(like.shape[1], device=like.device) * _DITHER_STEPS[1]
    return (down.frac_()[:, None] + across.frac_()).frac_().sub_(0.5)
