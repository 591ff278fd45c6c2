"""Keeps a split model working with diffusers' additions: LoRAs, IP-Adapters and step caches."""

from typing import Any
from weakref import ref

import torch
from torch import nn

from .calls import Call, frames, state
from .errors import RoutingError
from .layout import Layout, diffusers_hooks
from .module_hooks import ROUTER
from .versions import require
from .wiring import is_container


class _To:
    """Stands in for a model's ``to``, without keeping the model alive.

    diffusers places an adapter's layers by ``model.to(device=model.device, dtype=model.dtype)``,
    which would gather all the others on that device too.
    """

    __name__ = "to"

    def __init__(self, model: nn.Module, shadowed: Any) -> None:
        self._model, self.shadowed = ref(model), shadowed
        # accelerate wraps ``to`` as well, and by this mark removes its wrapper with its hooks.
        self._accelerate_added_attribute = hasattr(shadowed, "_accelerate_added_attribute")

    def __reduce__(self) -> Any:
        return _To, (self._model(), self.shadowed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        router = vars(model).get(ROUTER)
        is_loading = router and router.layout and any(frames("diffusers.loaders."))
        if is_loading and not args and kwargs.get("device") == model.device:
            _place_new_layers(model, router.layout, router.layout.device(model))
            return type(model).to(model, dtype=kwargs.get("dtype"))
        return (self.shadowed or type(model).to.__get__(model))(*args, **kwargs)


def keep_split(model: nn.Module, is_split: bool) -> None:
    current = vars(model).get("to")
    if is_split and not isinstance(current, _To):
        vars(model)["to"] = _To(model, current)
    elif not is_split and isinstance(current, _To):
        del vars(model)["to"]
        if current.shadowed:
            vars(model)["to"] = current.shadowed


def check_loaded(before: Layout, after: Layout) -> None:
    """peft puts a LoRA's layer beside its base layer, even if that is on the meta device."""
    for layer, path in after.emptied.items():
        if layer not in before:
            raise RoutingError(
                f"{path} lost its weights, as the layer that it adapts is offloaded or emptied. "
                "Unload the adapter. Then give that model room on a GPU, or load the pipeline "
                "without a device_map and call enable_sequential_cpu_offload()."
            )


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


def prepare_caches(
    layout: Layout, model: nn.Module, kwargs: dict[str, Any], call: Call
) -> dict[str, Any]:
    """Before each step, for the two caches that go wrong across devices without an error.

    Returns the denoiser's ``kwargs``.
    """
    for hook in diffusers_hooks(model).values():
        kind = type(hook).__name__
        if kind == "SeaCacheRootHook" and layout.is_split:
            _return_history(layout, model, hook, call)
        elif kind == "TextKVCacheTransformerHook":
            kwargs = _with_lasting_prompt(layout, model, kwargs)
    return kwargs


def _return_history(layout: Layout, model: nn.Module, hook: Any, call: Call) -> None:
    """The last block records it, and the first would skip nothing if it lay on another device."""
    readers = (m for m in model.modules() if "sea_cache_leader_block" in diffusers_hooks(m))
    device = layout.device(next(readers, model))
    for cached in require(hook, "state_manager._state_cache", "diffusers").values():
        cached.history = call.send(require(cached, "history", "diffusers"), device)


def _with_lasting_prompt(
    layout: Layout, model: nn.Module, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The cache knows a prompt by its address, which a freed copy would pass on to another."""
    name = "encoder_hidden_states"
    if state.whole_call is None or name not in kwargs:
        return kwargs
    return kwargs | {name: state.whole_call.send(kwargs[name], layout.device(model))}
