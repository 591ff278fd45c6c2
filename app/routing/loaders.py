"""Keeps a split model split while a LoRA or an IP-Adapter loads.

diffusers places the new layers by ``model.to(device=model.device, dtype=model.dtype)``, which
would gather all the others on that device too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .errors import RoutingError
from .layout import Layout
from .wiring import is_container


@contextlib.contextmanager
def kept_split(model: nn.Module, before: Layout) -> Iterator[None]:
    shadowed = vars(model).get("to")  # accelerate has its own
    ours = functools.wraps(model.to)(functools.partial(_to, model, before, model.to))
    vars(model)["to"] = ours
    try:
        yield
    finally:
        if vars(model).get("to") is ours:
            del vars(model)["to"]
            if shadowed:
                vars(model)["to"] = shadowed


def check_loaded(before: Layout, after: Layout) -> None:
    """peft puts a LoRA's layer beside its base layer, even if that is on the meta device."""
    for layer, path in after.emptied.items():
        if layer not in before:
            raise RoutingError(
                f"{path} lost its weights, as the layer that it adapts is offloaded or emptied. "
                "Unload the adapter. Then give that model room on a GPU, or load the pipeline "
                "without a device_map and call enable_sequential_cpu_offload()."
            )


def _to(model: Any, before: Layout, to: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args or kwargs.get("device") != model.device:
        return to(*args, **kwargs)
    _place_new_layers(model, before, before.device(model))
    return type(model).to(model, dtype=kwargs.get("dtype"))


def _place_new_layers(module: nn.Module, before: Layout, device: torch.device) -> None:
    """Each goes beside the layer that it wraps, or else beside the one that holds it."""
    for child in module.children():
        old = [part for part in child.modules() if part in before and before.devices(part)]
        if not old:
            child.to(device)
        elif is_container(child):
            _place_new_layers(child, before, device)
        else:
            _place_new_layers(child, before, before.device(old[0]))
