"""What routing remembers while a pipeline or a model is being called, per thread."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .links import any_link_is_corrupt, transfer


@dataclass(eq=False)
class Owner:
    """A routed pipeline, as its models see it."""

    via_host: bool = False
    strict: bool = False


class Call:
    """One call of a model. It copies a tensor to a given device at most once."""

    def __init__(self, via_host: bool, router: Any = None) -> None:
        self.via_host, self.router = via_host, router
        self.caller_device: torch.device | None = None
        self.copies: Any = None
        # Where the first of several ControlNets left its residuals.
        self.sum_devices: Any = None
        self.gather_residuals = False
        self.bridge: Any = None  # if this call opened one

    def send(self, value: Any, device: torch.device) -> Any:
        """Return ``value`` with every tensor in it on ``device``."""
        return map_tensors(lambda tensor: self._send_tensor(tensor, device), value)

    def shared_copies(self) -> Any:
        if self.copies is None:
            # Weak, so that a copy is freed together with its original.
            self.copies = torch.utils.weak.WeakIdKeyDictionary()
        return self.copies

    def _send_tensor(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if tensor.device == device:
            return tensor
        if torch.compiler.is_dynamo_compiling():  # which can neither test a link nor keep a copy
            return (tensor.cpu() if self.via_host or any_link_is_corrupt() else tensor).to(device)
        copies = self.shared_copies().setdefault(tensor, {})
        key = device, _version(tensor)
        # A version that has moved on means that one side was changed in place.
        if key not in copies or _version(copies[key]):
            copies[key] = transfer(tensor, device, self.via_host)
        return copies[key]


class _State(threading.local):
    def __init__(self) -> None:
        # These four are set while a routed pipeline is running.
        self.owner: Owner | None = None
        self.home: torch.device | None = None
        self.whole_call: Call | None = None  # for copies that must last from step to step
        self.is_bridged = False
        self.calls: list[Call] = []


state = _State()


@contextlib.contextmanager
def pipeline_call(owner: Owner, home: torch.device) -> Iterator[None]:
    outer = dict(vars(state))
    state.owner, state.home, state.whole_call, state.calls = owner, home, Call(owner.via_host), []
    try:
        yield
    finally:
        vars(state).update(outer)


def calling_pipeline_device() -> torch.device | None:
    """The device of the pipeline whose method is running, if any. Only the stack shows one that
    shares a model with a routed pipeline, and is not routed itself.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("diffusers.pipelines."):
            caller: Any = frame.f_locals.get("self")
            if hasattr(type(caller), "_execution_device"):
                return caller._execution_device
    return None


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply ``function`` to the tensors in nested containers, keeping those it leaves unchanged."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        entries = {key: map_tensors(function, item) for key, item in value.items()}
        if all(entries[key] is item for key, item in value.items()):
            return value
        # The output classes of diffusers and transformers are dataclasses as well as dicts.
        return type(value)(**entries) if hasattr(value, "__dataclass_fields__") else entries
    if type(value).__name__ == "DiagonalGaussianDistribution":
        parameters = function(value.parameters)
        if parameters is not value.parameters:
            return type(value)(parameters, value.deterministic)
    return value


def all_on(value: Any, device: torch.device) -> bool:
    if isinstance(value, torch.Tensor):
        return value.device == device
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return all(all_on(item, device) for item in items)
    return True


def first_device(value: Any) -> torch.device | None:
    if isinstance(value, torch.Tensor):
        return value.device
    if isinstance(value, dict):
        # Keyword order is the caller's choice, and a timestep is often left on the CPU.
        value = [value.get("hidden_states"), value.get("sample"), *value.values()]
    if isinstance(value, (list, tuple)):
        return next(filter(None, map(first_device, value)), None)
    return None


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
