"""Finds a network that runs on the CPU at every step, beside GPUs that wait for it."""

import torch
from torch import nn

from .layout import Layout, own_tensors

_HARMLESS_SHARE = 0.01  # of the weights; an adapter's small projection is often left there


def cpu_complaint(name: str, model: nn.Module, layout: Layout, gpu: torch.device) -> str | None:
    cpu = torch.device("cpu")
    if cpu not in layout.all_devices:
        return None
    on_cpu = total = 0
    for layer in model.modules():
        count = sum(tensor.numel() for tensor in own_tensors(layer))
        total += count
        on_cpu += count if layout.devices(layer)[:1] == (cpu,) else 0
    if on_cpu <= _HARMLESS_SHARE * total:
        return None
    part = name if on_cpu == total else f"{on_cpu / total:.0%} of {name}"
    return (
        f"{part} computes on the CPU while {gpu} waits, so each step will be very slow. "
        "A pipeline's device_map does not place a component that is passed in: give it a "
        f'device_map of its own, or call .to("{gpu}") on it.'
    )
