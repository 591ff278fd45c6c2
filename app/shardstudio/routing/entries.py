"""Routes ``encode`` and ``decode``, which pipelines call in place of a VAE's ``forward``."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from . import subclasses
from .calls import state

_METHODS = ("encode", "decode")
ROUTER = "_router"


def install(model: nn.Module) -> None:
    if any(hasattr(type(model), name) for name in _METHODS):
        subclasses.extend(model, _members)
    for name in vars(model).keys() & _METHODS:  # replaced on this object, as by torch.compile
        method = vars(model)[name]
        vars(model)[name] = functools.wraps(method)(functools.partial(_call, model, method))


def remove(model: nn.Module) -> None:
    subclasses.restore(model)
    for name in vars(model).keys() & _METHODS:
        method = vars(model)[name]
        if isinstance(method, functools.partial) and method.func is _call:
            vars(model)[name] = method.args[1]


def _call(model: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    router = vars(model).get(ROUTER)
    if router is None:  # someone's wrapper has kept this one past unroute
        return method(*args, **kwargs)
    output = None
    try:
        args, kwargs = router.enter(model, args, kwargs)
        output = method(*args, **kwargs)
    finally:
        output = router.leave(model, args, output)
    return output


def _members(base: Any) -> dict[str, Any]:
    def routed(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name))
        def method(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _call(model, functools.partial(getattr(base, name), model), *args, **kwargs)

        return method

    members: dict[str, Any] = {name: routed(name) for name in _METHODS if hasattr(base, name)}
    if isinstance(getattr(base, "device", None), property):
        # Some pipelines copy latents to this device themselves, over a link that may be corrupt.
        members["device"] = property(lambda vae: state.home or base.device.fget(vae))
    return members
