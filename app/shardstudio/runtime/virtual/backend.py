"""Registers ``vgpu`` with torch, as its PrivateUse1 backend."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import backend_registration

from shardstudio.planning import Host
from shardstudio.runtime.operations import FUSED, LINEAR, aten
from shardstudio.runtime.virtual import streams
from shardstudio.runtime.virtual.machine import Machine, VirtualCard, machine
from shardstudio.runtime.virtual.tensor import DEVICE_TYPE, copy, linear, run, to_copy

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

    Stream, Event = streams.Stream, streams.Event
    stream = staticmethod(streams.using)

    def current_stream(self, device: Any) -> streams.Stream:
        return streams.current(streams.index_of(device))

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
        for index in range(len(machine.cards)) if device is None else [streams.index_of(device)]:
            streams.synchronize(index)

    def empty_cache(self) -> None:
        for card in machine.cards:
            card.reserved_bytes = card.allocated_bytes

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _card(device: Any) -> VirtualCard:
    return machine.card(streams.index_of(device))


def install(
    capacities_bytes: Sequence[int], *, weightless: bool = False, speeds: Host | None = None
) -> Machine:
    """Give this process a virtual GPU per capacity. Calling it again swaps the cards.

    With ``speeds``, the clock runs as on that host's cards and links.
    """
    streams.reset()
    machine.speeds, machine.can_pin = speeds, True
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
    kernels.impl(aten._to_copy.default, to_copy, "PrivateUse1")
    for op in FUSED:
        kernels.impl(op, functools.partial(run, op), "AutogradPrivateUse1")
    kernels.impl(LINEAR, linear, "AutogradPrivateUse1")
    _libraries.extend((fallback, kernels))
