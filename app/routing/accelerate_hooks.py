"""Sets aside the hooks that ``device_map`` installs, and puts them back.

They resend shared tensors for every block, pull all inputs through the first GPU, and make
diffusers offload the whole pipeline to the CPU when a LoRA loads.

accelerate's ``forward`` looks its hook up at each call, so each is swapped for one that does
nothing. ``forward`` itself is never touched, as casting, caches and users wrap it too.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .offloading import accelerate_parts

_ORIGINAL = "_routing_original"


def set_aside(model: nn.Module, is_split: bool) -> None:
    accelerate = sys.modules.get("accelerate.hooks")
    if accelerate is None:
        return
    hooks = [part for m in _hooked(model) for part in accelerate_parts(m._hf_hook)]
    offloads = any(type(hook) is accelerate.AlignDevicesHook and hook.offload for hook in hooks)
    if offloads and not is_split:
        return  # sequential offload, which needs no help

    def idle(hook: Any) -> Any:
        is_aligning = type(hook) is accelerate.AlignDevicesHook and not hook.offload
        if not is_aligning or hasattr(hook, _ORIGINAL):
            return hook
        # diffusers knows by this class that it must fetch offloaded weights to load a LoRA.
        stand_in = accelerate.AlignDevicesHook() if offloads else accelerate.ModelHook()
        setattr(stand_in, _ORIGINAL, hook)
        return stand_in

    _swap_all(model, idle)


def put_back(model: nn.Module) -> None:
    _swap_all(model, lambda hook: getattr(hook, _ORIGINAL, hook))


def _hooked(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "_hf_hook" in vars(module)]


def _swap_all(model: nn.Module, swap: Callable[[Any], Any]) -> None:
    for module in _hooked(model):
        module._hf_hook = _swapped(swap, module._hf_hook)


def _swapped(swap: Callable[[Any], Any], hook: Any) -> Any:
    if not hasattr(hook, "hooks"):
        return swap(hook)
    hook.hooks = tuple(map(functools.partial(_swapped, swap), hook.hooks))
    return hook
