"""Checks, cheap enough for every step, that a model is still as it was when it was wired."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import nn

from .offloading import offload_device
from .wiring import Wiring

Probe = Callable[[], bool]


def probes_of(model: nn.Module, wiring: Wiring) -> list[Probe]:
    """That each wired module is still in the model and on its device. They keep none alive."""
    probes: list[Probe] = [functools.partial(_visits, ref(model), offload_device(model))]
    for path, module in model.named_modules():
        if module not in wiring.inputs:
            continue
        if path:
            parent, _, name = path.rpartition(".")
            holder = ref(model.get_submodule(parent))
            probes.append(functools.partial(_is_child, holder, name, ref(module)))
        for layer in module.modules():
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is not None and weight.device == wiring.inputs[module]:  # not offloaded
                probes.append(functools.partial(_visits, ref(layer), offload_device(layer)))
                probes.append(functools.partial(_weight_is_on, ref(layer), weight.device))
                break
    return probes


def _visits(module: Callable[[], Any], device: torch.device | None) -> bool:
    return module() is not None and offload_device(module()) == device


def _is_child(parent: Callable[[], Any], name: str, module: Callable[[], Any]) -> bool:
    return module() is not None and getattr(parent(), name, None) is module()


def _weight_is_on(layer: Callable[[], Any], device: torch.device) -> bool:
    weight = getattr(layer(), "weight", None)
    return weight is not None and weight.device == device
