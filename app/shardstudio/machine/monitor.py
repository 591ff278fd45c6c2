"""NVML snapshots. Every field may be missing, and NVML itself may be."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Reading:
    free_bytes: int | None = None
    utilisation_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None


def _ask(question: Callable[..., Any], *args: object) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        return question(*args)
    return None


@functools.cache
def driver_version() -> str | None:
    _ask(pynvml.nvmlInit)
    return _ask(pynvml.nvmlSystemGetDriverVersion)


@functools.cache
def _handle(uuid: str) -> Any:
    """By UUID, since NVML numbers the cards its own way and ignores CUDA_VISIBLE_DEVICES."""
    for prefix in ("GPU-", "MIG-") if driver_version() else ():
        handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, prefix + uuid)
        if handle is not None:
            return handle
    return None


def read(uuid: str | None) -> Reading:
    if uuid is None or (handle := _handle(uuid)) is None:
        return Reading()
    return Reading(
        _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).free),
        _ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        _ask(lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
        _ask(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
    )


def cards() -> list[tuple[str, tuple[int, int] | None]]:
    """The name and compute capability of every card that the driver has."""
    count = _ask(pynvml.nvmlDeviceGetCount) if driver_version() else 0
    handles = (_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count or 0))
    return [
        (
            _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        )
        for handle in handles
        if handle is not None
    ]


def drives_monitor(uuid: str | None) -> bool:
    handle = None if uuid is None else _handle(uuid)
    return handle is not None and bool(_ask(pynvml.nvmlDeviceGetDisplayActive, handle))


def slot(uuid: str) -> str:
    """Where a card is plugged in, and what that link can do at best."""
    if (handle := _handle(uuid)) is None:
        return ""
    address = _ask(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId)
    generation = _ask(lambda: pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle))
    width = _ask(lambda: pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle))
    return f"{address}, PCIe {generation} x{width}"
