"""Registers ``vgpu`` with torch, as its PrivateUse1 backend."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import backend_registration

from app.worker.virtual.machine import Machine, VirtualCard, machine
from app.worker.virtual.tensor import DEVICE_TYPE, aten, copy, run

_libraries: list[torch.library.Library] = []  # a registration ends when its library is collected
_ALLOCATOR_FUNCTIONS = (
    "empty_cache",
    "get_memory_info",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "synchronize",
)


class _DeviceModule(backend_registration._DummyBackendModule):
    """``torch.vgpu``: the part of ``torch.cuda`` that the app and accelerate call."""

    def device_count(self) -> int:
        return len(machine.cards)

    def get_memory_info(self, device: Any) -> tuple[int, int]:
        card = _card(device)
        return card.total_bytes - card.reserved_bytes, card.total_bytes

    def memory_allocated(self, device: Any) -> int:
        return _card(device).allocated_bytes

    def memory_reserved(self, device: Any) -> int:
        return _card(device).reserved_bytes

    def memory_stats(self, device: Any) -> dict[str, int]:
        return {}

    def set_per_process_memory_fraction(self, fraction: float, device: Any) -> None:
        _card(device).fraction = fraction

    mem_get_info = get_memory_info

    def max_memory_allocated(self, device: Any) -> int:
        return _card(device).peak_bytes

    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device: Any) -> None:
        _card(device).peak_bytes = _card(device).allocated_bytes

    def device(self, device: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def synchronize(self, device: Any = None) -> None:
        """Work is finished by the time its call returns."""

    def empty_cache(self) -> None:
        for card in machine.cards:
            card.reserved_bytes = card.allocated_bytes

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _card(device: Any) -> VirtualCard:
    return machine.card(device if isinstance(device, int) else torch.device(device).index or 0)


def install(capacities_bytes: Sequence[int], *, weightless: bool = False) -> Machine:
    """Give this process a virtual GPU per capacity. Calling it again swaps the cards."""
    machine.cards = [VirtualCard(total) for total in capacities_bytes]
    machine.weightless = weightless
    machine.corrupt_links.clear()
    machine.reset_counters()
    if not _libraries:
        _register()
    return machine


def _register() -> None:
    module = _DeviceModule()
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, module)
    # torch.accelerator asks a C++ allocator for these, and a Python backend has none.
    for name in _ALLOCATOR_FUNCTIONS:
        setattr(torch.accelerator, name, getattr(module, name))
    torch.__future__.set_swap_module_params_on_conversion(True)  # keeps tied weights tied
    # Operations that create a tensor have no virtual argument, so they arrive by dispatch key.
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(run, "PrivateUse1")
    kernels.impl("copy_", copy, "PrivateUse1")
    # These would otherwise be built from an empty tensor that is then resized.
    for op in (
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
        aten.linspace.default,
        aten.logspace.default,
        aten.eye.default,
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten._local_scalar_dense.default,
    ):
        kernels.impl(op, functools.partial(run, op), "PrivateUse1")
    # One operation, like CUDA's fused kernels, so that no score matrix is charged.
    attention = aten.scaled_dot_product_attention.default
    kernels.impl(attention, functools.partial(run, attention), "AutogradPrivateUse1")
    _libraries.extend((fallback, kernels))
