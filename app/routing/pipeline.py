"""``route`` and ``unroute``: gives a pipeline a home device and a router for each model."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .accelerate_hooks import refuse_whole_model_offload
from .calls import pipeline_call
from .layout import Layout, RoutingError
from .links import check_links
from .model import Owner, Role, Router

Pipeline = TypeVar("Pipeline")
_ATTRIBUTE = "_route"


@dataclass
class _Route:
    owner: Owner
    chosen_home: torch.device | None = None
    routers: list[Router] = field(default_factory=list)

    def follow(self, pipe: Any) -> torch.device:
        """Catch up with components that were swapped or moved, and return the home device."""
        current = list(models(pipe))
        if [model for _, model, _ in current] != [router.model for router in self.routers]:
            for name, model, _ in current:
                refuse_whole_model_offload(model, name)
                Layout(model, name)  # raises before anything has been changed
            previous, self.routers = self.routers, []
            for name, model, role in current:
                self.routers.append(Router.of(model) or Router(model, name, role))
                self.routers[-1].owners.append(self.owner)
            for router in previous:
                router.release(self.owner)
        for router in self.routers:
            router.refresh()
        self.owner.home = self.chosen_home or self._default_home()
        return self.owner.home

    def devices(self) -> list[torch.device]:
        """Every device in use, the denoiser's first."""
        routers = sorted(self.routers, key=lambda r: r.name not in ("transformer", "unet"))
        return list(dict.fromkeys(d for r in routers for d in r.layout.devices(r.model)))

    def _default_home(self) -> torch.device:
        # A GPU if there is one, since a GPU's generator cannot make noise on the CPU.
        return next((d for d in self.devices() if d.type != "cpu"), torch.device("cpu"))


def route(
    pipe: Pipeline, *, via_host: bool | None = None, home: torch.device | str | None = None
) -> Pipeline:
    """Make a loaded diffusers pipeline run wherever its weights are. No weight is moved.

    ``via_host=True`` sends every GPU-to-GPU copy through host memory. ``home`` is the device for
    the latents and the scheduler; by default, the denoiser's first GPU. Calling it again reads
    the placement anew, and keeps the options that are not given.
    """
    if not isinstance(getattr(pipe, "components", None), dict):
        raise RoutingError(f"route() takes a diffusers pipeline, not a {type(pipe).__name__}.")
    routed: _Route = vars(pipe).get(_ATTRIBUTE) or _Route(Owner(torch.device("cpu"), False))
    if via_host is not None:
        routed.owner.via_host = via_host
    if home is not None:
        routed.chosen_home = torch.empty(0, device=home).device
    for router in routed.routers:
        router.rewire()
    routed.follow(pipe)
    if _ATTRIBUTE not in vars(pipe):
        vars(pipe)[_ATTRIBUTE] = routed
        object.__setattr__(pipe, "__class__", _routed_class(type(pipe)))  # type: ignore[arg-type]
    if not routed.owner.via_host:
        check_links(routed.devices())
    return pipe


def unroute(pipe: Pipeline) -> Pipeline:
    """Undo ``route``. Models that another routed pipeline shares stay routed."""
    if routed := vars(pipe).pop(_ATTRIBUTE, None):
        for router in routed.routers:
            router.release(routed.owner)
        object.__setattr__(pipe, "__class__", type(pipe).__base__)
    return pipe


def models(pipe: Any) -> Iterator[tuple[str, nn.Module, Role]]:
    for name, component in pipe.components.items():
        if not isinstance(component, nn.Module):
            continue
        model: Any = getattr(component, "_orig_mod", component)  # inside torch.compile's wrapper
        if name == "controlnet" and hasattr(model, "nets"):
            yield name, model, "controlnet sum"
            for index, net in enumerate(model.nets):
                yield f"{name}.nets.{index}", getattr(net, "_orig_mod", net), "controlnet"
        elif name == "controlnet":
            yield name, model, "controlnet"
        else:
            yield name, model, "text encoder" if name.startswith("text_encoder") else "model"


@functools.cache
def _routed_class(base: Any) -> type:
    """A subclass, as Python finds ``__call__`` and properties on the class alone."""

    def execution_device(pipe: Any) -> torch.device:
        if routed := vars(pipe).get(_ATTRIBUTE):
            return routed.follow(pipe)
        return base._execution_device.fget(pipe)  # made by type(pipe)(...), so not routed

    def at_home(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
            if _ATTRIBUTE not in vars(pipe):
                return method(pipe, *args, **kwargs)
            with pipeline_call(pipe._execution_device):
                return method(pipe, *args, **kwargs)

        return call

    def load_lora_weights(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        for name, model, _ in models(pipe):
            if name in pipe._lora_loadable_modules and any(p.is_meta for p in model.parameters()):
                raise RoutingError(
                    f"{name} is partly offloaded by accelerate, so a LoRA cannot be loaded into "
                    "it once it is routed. Load the LoRA before route()."
                )
        return base.load_lora_weights(pipe, *args, **kwargs)

    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "_execution_device": property(execution_device),
    }
    for name in ("__call__", "encode_prompt"):
        if any(name in vars(ancestor) for ancestor in base.__mro__):
            members[name] = at_home(getattr(base, name))
    if hasattr(base, "load_lora_weights"):
        members["load_lora_weights"] = functools.wraps(base.load_lora_weights)(load_lora_weights)
    return type(base)(base.__name__, (base,), members)
