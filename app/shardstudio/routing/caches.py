"""The two of diffusers' step caches that go wrong across devices without an error."""

from typing import Any

from torch import nn

from .calls import Call, state
from .layout import Layout
from .offloading import diffusers_hooks
from .versions import require


def prepare(layout: Layout, model: nn.Module, kwargs: dict[str, Any], call: Call) -> dict[str, Any]:
    """Called before each step. Returns the denoiser's ``kwargs``."""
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
