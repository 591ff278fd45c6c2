"""Checks that the installed libraries have the private names that routing depends on.

Nothing in this package touches one of them while it is imported.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .errors import RoutingError

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Keeps ``torch.compile`` out of a function."""
    disable = getattr(getattr(torch, "compiler", None), "disable", None)
    return disable(function) if disable else function


def check_libraries(pipe: Any) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("torch.utils.weak")
    require(torch, "utils.weak.WeakIdKeyDictionary", "torch")
    require(torch, "compiler.is_dynamo_compiling", "torch")
    require(torch, "Tensor._version", "torch")
    for name in ("_modules", "_compiled_call_impl"):
        require(nn.Identity(), name, "torch")
    if any(base.__module__.startswith("diffusers.") for base in type(pipe).__mro__):
        require(type(pipe), "_execution_device", "diffusers")
    # A library that was never imported has hooked nothing. Each is tried on a spare layer.
    if accelerate := sys.modules.get("accelerate.hooks"):
        layer = nn.Identity()
        hook = require(accelerate, "AlignDevicesHook", "accelerate")()
        require(accelerate, "add_hook_to_module", "accelerate")(layer, hook)
        require(accelerate, "ModelHook", "accelerate")
        for name in ("_hf_hook.execution_device", "_hf_hook.offload"):
            require(layer, name, "accelerate")
    if diffusers := sys.modules.get("diffusers.hooks"):
        layer = nn.Identity()
        require(diffusers, "HookRegistry.check_if_exists_or_initialize", "diffusers")(layer)
        require(layer, "_diffusers_hook.hooks", "diffusers")


def require(owner: Any, path: str, library: str) -> Any:
    """The attribute at a dotted ``path``, or a refusal that names it."""
    for name in path.split("."):
        if not hasattr(owner, name):
            version = getattr(sys.modules.get(library), "__version__", "as installed")
            raise RoutingError(
                f"route() needs {path}, which {library} {version} does not have. Install the "
                f"{library} that Shard Studio's requirements.txt names, or a newer Shard Studio."
            )
        owner = getattr(owner, name)
    return owner
