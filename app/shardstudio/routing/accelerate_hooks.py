"""Sets aside the hooks that ``device_map`` installs, and puts them back.

They resend shared tensors for every block, pull all inputs through the first GPU, and make
diffusers offload the whole pipeline to the CPU when a LoRA loads.

accelerate's ``forward`` looks its hook up at each call, so each is swapped for a stand-in.
``forward`` itself is never touched, as casting, caches and users wrap it too.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .calls import state
from .layout import Layout, accelerate_parts, numbered


class ModelHook:
    """Idle in a routed call. A script that calls ``forward`` itself gets the original's work.

    It has the name of accelerate's base class, by which quantisers rebuild a layer's hook.
    """

    routing_original: Any = None

    def __init__(self, original: Any, is_current: bool) -> None:
        """``is_current``: whether the module is still on the original's device."""
        self.routing_original, self.is_current = original, is_current

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.routing_original, name)

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if state.calls or not self.is_current:
            return args, kwargs
        return self.routing_original.pre_forward(module, *args, **kwargs)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        if state.calls or not self.is_current:
            return output
        return self.routing_original.post_forward(module, output)


def set_aside(model: nn.Module, layout: Layout) -> None:
    accelerate = sys.modules.get("accelerate.hooks")
    if accelerate is None:
        return
    aligning = accelerate.AlignDevicesHook
    hooks = [part for m in _hooked(model) for part in accelerate_parts(m._hf_hook)]
    offloads = any(type(hook) is aligning and hook.offload for hook in hooks)
    if offloads and not layout.is_split:
        return  # sequential offload, which needs no help

    def stand_in(module: nn.Module, hook: Any) -> Any:
        hook = _original(module, hook)
        if type(hook) is not aligning or hook.offload:
            return hook
        if offloads and module is model:
            # diffusers knows by this class that it must fetch offloaded weights to load a LoRA.
            idle = aligning()
            idle.routing_original = hook
            return idle
        device = hook.execution_device
        return ModelHook(hook, device is None or numbered(device) in layout.devices(module))

    _swap_all(model, stand_in)


def put_back(model: nn.Module) -> None:
    _swap_all(model, _original)


def _original(module: nn.Module, hook: Any) -> Any:
    return getattr(hook, "routing_original", hook)


def _hooked(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "_hf_hook" in vars(module)]


def _swap_all(model: nn.Module, swap: Callable[[nn.Module, Any], Any]) -> None:
    for module in _hooked(model):
        module._hf_hook = _swapped(functools.partial(swap, module), module._hf_hook)


def _swapped(swap: Callable[[Any], Any], hook: Any) -> Any:
    if not hasattr(hook, "hooks"):
        return swap(hook)
    hook.hooks = tuple(_swapped(swap, part) for part in hook.hooks)
    return hook
