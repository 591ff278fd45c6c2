"""The hooks that route one model. Pipelines that share the model share its router."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import accelerate_hooks
from .calls import Call, all_on, first_device, map_tensors, state
from .layout import Layout
from .seams import SEAMS
from .wiring import Wiring, for_class

Role = Literal["model", "text encoder", "controlnet", "controlnet sum"]
_ATTRIBUTE = "_router"
_ENTRY_METHODS = ("encode", "decode")
_rewiring = threading.Lock()


@dataclass(eq=False)
class Owner:
    """A routed pipeline, as its models see it."""

    home: torch.device
    via_host: bool


class Router:
    def __init__(self, model: nn.Module, name: str, role: Role) -> None:
        self.model, self.name, self.role = model, name, role
        self.owners: list[Owner] = []
        self.layout = Layout(model, name)
        self._inner: list[RemovableHandle] = []
        self._probes: list[Callable[[], bool]] = []
        self._input_device: torch.device | None = None
        # Each net of a multi-ControlNet has a router of its own.
        self._set_aside = [] if role == "controlnet sum" else accelerate_hooks.set_aside(model)
        self._outer = [
            model.register_forward_pre_hook(self._enter, with_kwargs=True),
            model.register_forward_hook(self._leave, always_call=True),
        ]
        entries = [method for method in _ENTRY_METHODS if hasattr(model, method)]
        wrappers: dict[str, Callable[..., Any]] = dict.fromkeys(entries, self._entry_method)
        if role == "text encoder":
            wrappers["to"] = self._to
        self._shadowed = {name: vars(model).get(name) for name in wrappers}
        for method, wrapper in wrappers.items():
            original = getattr(model, method)
            vars(model)[method] = functools.wraps(original)(functools.partial(wrapper, original))
        vars(model)[_ATTRIBUTE] = self
        self._class = type(model)
        if entries and hasattr(self._class, "device"):
            model.__class__ = _at_home(cast(Any, self._class))
        self.rewire()

    @staticmethod
    def of(model: nn.Module) -> "Router | None":
        return vars(model).get(_ATTRIBUTE)

    def release(self, owner: Owner) -> None:
        """Remove every trace once no routed pipeline uses the model."""
        self.owners.remove(owner)
        if self.owners:
            return
        for handle in (*self._outer, *self._inner):
            handle.remove()
        for name, shadowed in {**self._shadowed, _ATTRIBUTE: None}.items():
            del vars(self.model)[name]
            if shadowed is not None:
                vars(self.model)[name] = shadowed
        self.model.__class__ = self._class
        accelerate_hooks.put_back(self._set_aside)

    def refresh(self) -> None:
        """A LoRA replaces modules, and ``.to()`` moves them, without telling anyone."""
        with _rewiring:
            if not all(holds() for holds in self._probes):
                self.rewire()

    def rewire(self) -> None:
        if self.role == "controlnet sum":
            return
        self.layout = Layout(self.model, self.name)
        wiring = Wiring(self.layout)
        wiring.visit(self.model)
        for handle in self._inner:
            handle.remove()
        self._probes = _probes(self.model, wiring)
        self._input_device = wiring.inputs.pop(self.model, None)
        self._inner = []
        for module in dict.fromkeys([*wiring.inputs, *wiring.flowing]):
            if module is not self.model:
                hook = functools.partial(self._move_inputs, wiring.inputs.get(module))
                self._inner.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        for targets, always in ((wiring.outputs, True), (wiring.gathered, False)):
            for module, device in targets.items():
                move = functools.partial(self._move_outputs, device, always)
                self._inner.append(module.register_forward_hook(move))

    def _new_call(self) -> Call:
        return Call(via_host=any(owner.via_host for owner in self.owners))

    def _call(self) -> Call:
        return state.calls[-1] if state.calls else self._new_call()

    @torch.compiler.disable
    def _enter(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._new_call()
        call.caller_device = first_device((args, kwargs))
        if state.calls:
            call.copies = state.calls[-1].copies
        state.calls.append(call)
        self.refresh()
        return self._move_inputs(self._input_device, model, args, kwargs)

    @torch.compiler.disable
    def _leave(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not state.calls:
            return output  # an earlier hook raised before ours ran
        call = state.calls.pop()
        if self.role == "controlnet" and state.calls:
            return _meet_earlier_residuals(state.calls[-1], output)
        if self.role.startswith("controlnet") and state.home is not None:
            return output  # the routed denoiser fetches each residual to where it is added
        # A pipeline hands token ids to the encoder's own device, so they do not show the caller's.
        if self.role == "text encoder":
            return call.send(output, state.home or self.owners[-1].home)
        return call.send(output, call.caller_device) if call.caller_device else output

    def _entry_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = None
        try:
            args, kwargs = self._enter(self.model, args, kwargs)
            output = method(*args, **kwargs)
        finally:
            output = self._leave(self.model, args, output)
        return output

    @torch.compiler.disable
    def _move_inputs(
        self, device: torch.device | None, module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if device is not None and all_on((args, kwargs), device):
            return args, kwargs
        call = self._call()
        if seam := for_class(SEAMS, module):
            kwargs = dict(kwargs)
            seam(self.layout, module, kwargs, call)
        return (args, kwargs) if device is None else call.send((args, kwargs), device)

    @torch.compiler.disable
    def _move_outputs(
        self, device: torch.device, always: bool, module: nn.Module, args: Any, output: Any
    ) -> Any:
        call = self._call()
        return call.send(output, device) if always or call.gather_residuals else output

    def _to(self, to: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After loading a LoRA, diffusers gathers the encoder on its first device by this call."""
        model: Any = self.model
        if args or kwargs != {"device": model.device, "dtype": model.dtype}:
            return to(*args, **kwargs)
        for layer in model.modules():
            if hasattr(layer, "base_layer"):
                weight = layer.get_base_layer().weight
                layer.to(weight.device, weight.dtype)
        return model


@functools.cache
def _at_home(base: Any) -> Any:
    """A VAE class whose ``device`` is home while a routed pipeline runs.

    Some pipelines copy latents to that device themselves, over a link that may be corrupt.
    """
    device = property(lambda vae: state.home or base.device.fget(vae))
    return type(base)(base.__name__, (base,), {"__module__": base.__module__, "device": device})


def _probes(model: nn.Module, wiring: Wiring) -> list[Callable[[], bool]]:
    """Cheap checks that each wired module is still in the model and still on its device."""
    probes: list[Callable[[], bool]] = []
    for path, module in model.named_modules():
        if module not in wiring.inputs:
            continue
        if path:
            parent, _, name = path.rpartition(".")
            siblings = model.get_submodule(parent)._modules
            probes.append(functools.partial(_is_entry, siblings, name, module))
        for layer in module.modules():
            weight = layer._parameters.get("weight")
            if weight is not None and weight.device == wiring.inputs[module]:  # not offloaded
                probes.append(functools.partial(_weight_is_on, layer, weight.device))
                break
    return probes


def _is_entry(modules: dict[str, Any], name: str, module: nn.Module) -> bool:
    return modules.get(name) is module


def _weight_is_on(layer: nn.Module, device: torch.device) -> bool:
    return layer.weight.device == device


def _meet_earlier_residuals(summing: Call, residuals: Any) -> Any:
    if summing.sum_devices is None:
        summing.sum_devices = map_tensors(lambda tensor: tensor.device, residuals)
        return residuals

    def meet(value: Any, devices: Any) -> Any:
        if isinstance(devices, torch.device):
            return summing.send(value, devices)
        if isinstance(value, dict):
            return type(value)(**{key: meet(item, devices.get(key)) for key, item in value.items()})
        if isinstance(value, (list, tuple)) and devices is not None:
            return type(value)([*map(meet, value, devices), *value[len(devices) :]])
        return value

    return meet(residuals, summing.sum_devices)
