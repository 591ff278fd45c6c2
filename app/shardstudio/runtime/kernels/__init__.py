"""comfy-kitchen's fused kernels, each beside the plain torch that a card uses if it fails on it.

``selftest`` decides that. On the CPU and on virtual GPUs, the library's eager code runs.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy_kitchen
import torch
from torch.nn import functional

from shardstudio.planning.hardware.cards import INT8_KERNEL

# As operators, which the tracer, the virtual GPUs and torch.compile each take whole.
_OPERATORS = torch.ops.comfy_kitchen
INT8_LINEAR = _OPERATORS.int8_linear.default


@dataclass(frozen=True)
class Kernel:
    name: str
    fused: Callable[..., torch.Tensor]
    plain: Callable[..., torch.Tensor]
    unused_on: set[torch.device] = field(default_factory=set)

    def __call__(self, inputs: torch.Tensor, *others: Any) -> torch.Tensor:
        if inputs.device in self.unused_on:
            return self.plain(inputs, *others)
        # It launches on a raw stream, which must be one of the current card.
        with torch.cuda.device(inputs.device) if inputs.is_cuda else contextlib.nullcontext():
            return self.fused(inputs, *others)


def rotated(values: torch.Tensor, group: int) -> torch.Tensor:
    """Each group of columns times the regular Hadamard matrix. Done twice, it changes nothing."""
    if not group:
        return values
    # Made on the card, since an upload would wait for it.
    matrix = smallest = 0.5 - torch.eye(4, dtype=values.dtype, device=values.device).flip(0)
    while len(matrix) < group:
        matrix = torch.kron(matrix, smallest)
    return (values.reshape(-1, group) @ matrix).view(values.shape)


def _modulated_norm(
    states: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float
) -> torch.Tensor:
    return functional.layer_norm(states, states.shape[-1:], eps=eps).mul_(1 + scale).add_(shift)


def _norm_and_rotate(
    heads: torch.Tensor, rotations: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    pairs = functional.rms_norm(heads, heads.shape[-1:], weight, eps).unflatten(-1, (-1, 1, 2))
    turned = (rotations[..., 0] * pairs[..., 0]).addcmul_(rotations[..., 1], pairs[..., 1])
    return turned.flatten(-2).to(heads.dtype)


def _int8_product(
    inputs: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: Any, group: int
) -> torch.Tensor:
    code = comfy_kitchen.DTYPE_TO_CODE[inputs.dtype]
    return INT8_LINEAR(inputs, weight, scales, bias, code, bool(group), group or 256)


def _unpacked_product(
    inputs: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: Any, group: int
) -> torch.Tensor:
    return functional.linear(rotated(inputs, group), weight.to(inputs.dtype).mul_(scales), bias)


# Takes (batch, tokens, width), and a scale and a shift of (batch, 1, width).
modulated_norm = Kernel("adaln", _OPERATORS.adaln.default, _modulated_norm)
# Takes (batch, tokens, heads, width), and a 2 x 2 matrix for each token and pair of columns.
norm_and_rotate = Kernel("rms_rope1", _OPERATORS.rms_rope1.default, _norm_and_rotate)
# Rotates its inputs as the weight was, and rounds them with a scale for each token.
int8_linear = Kernel(INT8_KERNEL, _int8_product, _unpacked_product)
KERNELS = modulated_norm, norm_and_rotate, int8_linear
