"""Holds each fused kernel against plain torch, on the card that is to run it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardstudio.errors import OUT_OF_MEMORY, KernelsFailed
from shardstudio.planning import Host
from shardstudio.runtime import devices, kernels
from shardstudio.runtime.kernels import KERNELS, Kernel

_log = logging.getLogger(__name__)
_TOKENS, _WIDTH, _HEAD_WIDTH, _OUTPUTS = 400, 1024, 128, 768
# Of the result's norm. Rounding to int8 and to bfloat16 each cost about 1%, and a fault far more.
_TOLERANCE = 0.03
# Times its result, the memory that a call may take. The int8 product may have an int32 result
# first. The library falls back to eager code without a word, and that takes more.
_MOST_MEMORY = {"adaln": 1.5, "rms_rope1": 1.5, "int8_linear": 4.5}

Random = Callable[..., torch.Tensor]


def choose_kernels(
    host: Host, cards: Iterable[int], dtype: torch.dtype
) -> dict[int, dict[str, str]]:
    """Stops the use of those that a card cannot run. Returns the new faults, by card and kernel.

    Raises KernelsFailed if one has left its card unusable for this process.
    """
    faults: dict[int, dict[str, str]] = {}
    # The library takes the first card that it meets as the model of all.
    for card in sorted(map(host.card, cards), key=lambda card: card.capability, reverse=True):
        device = torch.device(host.device(card.index))
        for kernel in KERNELS:
            kernel.unused_on.discard(device)
            is_possible = card.has_int8_cores or kernel is not kernels.int8_linear
            if not is_possible or kernel.name in dict(card.failed_kernels):
                kernel.unused_on.add(device)
            # Only a real card runs the library's compiled code.
            elif card.uuid and (fault := fault_of(kernel, device, dtype)):
                _log.warning("The kernel %s fails on GPU %d: %s", kernel.name, card.index, fault)
                kernel.unused_on.add(device)
                faults.setdefault(card.index, {})[kernel.name] = fault
                try:
                    devices.finish(device)
                except RuntimeError:
                    raise KernelsFailed(faults) from None
    return faults


@torch.no_grad()
def fault_of(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    for arguments in _CALLS[kernel.name](random):
        try:
            fault = _fault_in(kernel, arguments)
        except Exception as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise  # which says nothing of the kernel
            fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if fault:
            return fault
    return None


def _fault_in(kernel: Kernel, arguments: tuple[Any, ...]) -> str | None:
    expected = kernel.plain(*map(_in_float32, arguments))
    found = kernel(*arguments)
    error = ((found.float() - expected).norm() / expected.norm()).item()
    if not error <= _TOLERANCE:  # or it is NaN
        return f"it differs from plain torch by {error:.0%}"
    # The library has no compiled rotation in float32, and a single row has paths of its own.
    if found.is_cpu or found.dtype == torch.float32 or found.shape[1] == 1:
        return None
    # What its second half of the tokens takes, since a call may also take a fixed workspace.
    half = tuple(map(_first_half, arguments))
    taken_bytes = _peak_bytes(kernel, arguments) - _peak_bytes(kernel, half)
    if taken_bytes > _MOST_MEMORY[kernel.name] * found.nbytes / 2:
        return "comfy-kitchen has no compiled code for this card and driver"
    return None


def _peak_bytes(kernel: Kernel, arguments: tuple[Any, ...]) -> int:
    index = arguments[0].device.index
    before = torch.accelerator.memory_allocated(index)
    torch.accelerator.reset_peak_memory_stats(index)
    kernel(*arguments)
    return torch.accelerator.max_memory_allocated(index) - before


def _first_half(value: Any) -> Any:
    has_tokens = torch.is_tensor(value) and value.shape[1:2] == (_TOKENS,)
    return value[:, : _TOKENS // 2] if has_tokens else value


def _in_float32(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


def _norm_calls(random: Random) -> Iterator[tuple[Any, ...]]:
    scale, shift = random(1, 1, 2 * _WIDTH).chunk(2, dim=2)
    yield 1 + random(1, _TOKENS, _WIDTH), scale, shift, 1e-6


def _rotation_calls(random: Random) -> Iterator[tuple[Any, ...]]:
    rotations = random(1, _TOKENS, 1, _HEAD_WIDTH // 2, 2, 2, dtype=torch.float32)
    side_by_side = random(1, _TOKENS, 2 * _WIDTH).unflatten(2, (-1, _HEAD_WIDTH))
    for heads in (side_by_side, side_by_side.chunk(2, dim=2)[1]):
        yield heads, rotations, random(_HEAD_WIDTH), 1e-6


def _int8_calls(random: Random) -> Iterator[tuple[Any, ...]]:
    weight = (40 * random(_OUTPUTS, _WIDTH)).clamp(-127, 127).to(torch.int8)
    scales = (1 + random(_OUTPUTS, 1, dtype=torch.float32).abs()) / 2000
    for tokens in (_TOKENS, 1):
        yield random(1, tokens, _WIDTH), weight, scales, random(_OUTPUTS), 256
        yield random(1, tokens, _WIDTH), weight, scales, None, 0
    yield random(1, _TOKENS, _WIDTH), weight, scales, None, 64


_CALLS = {"adaln": _norm_calls, "rms_rope1": _rotation_calls, "int8_linear": _int8_calls}
