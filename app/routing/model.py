"""The hooks that route one model. Pipelines that share the model share its router."""

import functools
import threading
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import accelerate_hooks, caches, entries
from .bridge import Bridge
from .calls import (
    Call,
    Owner,
    all_on,
    calling_pipeline_device,
    first_device,
    map_tensors,
    state,
)
from .compiled import is_compiled
from .components import Role
from .errors import RoutingError
from .layout import Layout, own_tensors
from .probes import Probe, probes_of
from .seams import send_joined
from .versions import uncompiled
from .wiring import Wiring

_rewiring = threading.RLock()


class Router:
    """It holds no module, so a model that its pipeline drops is freed at once.

    ``torch.compile`` traces the hooks, and with ``fullgraph=True`` allows no break in them. What
    it cannot trace is therefore skipped while it does.
    """

    layout: Layout

    def __init__(self, model: nn.Module, name: str, role: Role) -> None:
        self.name, self.role = name, role
        self.owners: list[Owner] = []
        self._inner: list[RemovableHandle] = []
        self._probes: list[Probe] | None = None  # until it is wired
        self._input_device: torch.device | None = None
        self._outer = [
            model.register_forward_pre_hook(self.enter, with_kwargs=True),
            model.register_forward_hook(self.leave, always_call=True),
        ]
        vars(model)[entries.ROUTER] = self
        entries.install(model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is wired at its first call, as weak references cannot be copied."""
        return vars(self) | {"layout": None, "_probes": None}

    @staticmethod
    def of(model: nn.Module) -> "Router | None":
        return vars(model).get(entries.ROUTER)

    def release(self, model: nn.Module, owner: Owner) -> None:
        """Remove every trace once no routed pipeline uses the model."""
        self.owners.remove(owner)
        if self.owners:
            return
        for handle in (*self._outer, *self._inner):
            handle.remove()
        del vars(model)[entries.ROUTER]
        entries.remove(model)
        accelerate_hooks.put_back(model)

    def refresh(self, model: nn.Module) -> None:
        """A LoRA replaces modules, and ``.to()`` moves them, without telling anyone."""
        with _rewiring:
            if not self._probes_hold():
                self.read(model)

    def _probes_hold(self) -> bool:
        return self._probes is not None and all(holds() for holds in self._probes)

    def read(self, model: nn.Module) -> None:
        """Read the whole placement, and wire the model for it."""
        with _rewiring:
            layout = Layout(model, self.name)
            accelerate_hooks.set_aside(model, layout.is_split)
            if self._probes_hold() and layout == self.layout:
                return
            wiring = Wiring(layout)
            if self.role != "controlnet sum":  # each of its nets has a router of its own
                wiring.visit(model)
            self.layout, self._probes = layout, probes_of(model, wiring)
            self._hook_modules(model, wiring)

    def _hook_modules(self, model: nn.Module, wiring: Wiring) -> None:
        for handle in self._inner:
            handle.remove()
        self._input_device = wiring.inputs.pop(model, None)
        self._inner = []
        for module in dict.fromkeys([*wiring.inputs, *wiring.flowing]):
            if module is not model:
                hook = functools.partial(self._move_inputs, wiring.inputs.get(module))
                self._inner.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        for targets, always in ((wiring.outputs, True), (wiring.gathered, False)):
            for module, device in targets.items():
                move = functools.partial(self._move_outputs, device, always)
                self._inner.append(module.register_forward_hook(move))
        for layer, path in self.layout.emptied.items():
            refuse = functools.partial(_refuse_if_empty, path)
            self._inner.append(layer.register_forward_pre_hook(refuse))

    def _new_call(self) -> Call:
        return Call(any(owner.via_host for owner in self.owners), self)

    def _call(self) -> Call:
        return state.calls[-1] if state.calls else self._new_call()

    def enter(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._new_call()
        call.caller_device = first_device((args, kwargs))
        state.calls.append(call)
        if not torch.compiler.is_dynamo_compiling():
            kwargs = self._begin(model, kwargs, call)
        return self._move_inputs(self._input_device, model, args, kwargs)

    @uncompiled
    def _begin(self, model: nn.Module, kwargs: dict[str, Any], call: Call) -> dict[str, Any]:
        self.refresh(model)
        if len(state.calls) > 1:
            call.copies = state.calls[-2].shared_copies()
        if self.role == "text encoder" and state.home is None:
            call.caller_device = calling_pipeline_device() or call.caller_device
        if self._needs_bridge(model):
            call.bridge = Bridge(call.via_host).__enter__()
        return caches.prepare(self.layout, model, kwargs, call)

    def _needs_bridge(self, model: nn.Module) -> bool:
        """In a user's own loop, or beside a compiled model, no pipeline has opened one."""
        owners = [state.owner] if state.owner else self.owners
        if state.is_bridged or all(owner.strict for owner in owners):
            return False
        return self.layout.is_split and not is_compiled(model)

    def leave(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not state.calls or state.calls[-1].router is not self:
            return output  # an earlier hook raised before ours ran
        call = state.calls.pop()
        if call.bridge is not None:
            call.bridge.__exit__(None, None, None)
        if self.role == "controlnet" and state.calls:
            summing = state.calls[-1]
            if summing.router.role == "controlnet sum":
                return _meet_earlier_residuals(summing, output)
        if self.role.startswith("controlnet") and state.home is not None:
            return output  # the routed denoiser fetches each residual to where it is added
        # A pipeline hands token ids to the encoder's own device, so they do not show the caller's.
        if self.role == "text encoder" and state.home is not None:
            return call.send(output, state.home)
        return output if call.caller_device is None else call.send(output, call.caller_device)

    def _move_inputs(
        self, device: torch.device | None, module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if device is not None and all_on((args, kwargs), device):
            return args, kwargs
        call = self._call()
        kwargs = send_joined(self.layout, module, kwargs, call)
        return (args, kwargs) if device is None else call.send((args, kwargs), device)

    def _move_outputs(
        self, device: torch.device, always: bool, module: nn.Module, args: Any, output: Any
    ) -> Any:
        call = self._call()
        return call.send(output, device) if always or call.gather_residuals else output


def _refuse_if_empty(path: str, layer: nn.Module, args: Any) -> None:
    if any(tensor.is_meta for tensor in own_tensors(layer)):
        raise RoutingError(
            f"{path} is on the meta device and has no weights, but this call uses it. "
            "Load it first."
        )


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
