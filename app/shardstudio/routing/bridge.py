"""Copies tensors for the operations that run between modules.

Hooks see only what passes in and out of modules. A replaced ``forward``, a step cache or a
callback joins tensors in between, at places that cannot be known beforehand.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .containers import map_tensors, tensors_in
from .errors import RoutingError
from .links import any_link_is_corrupt, is_known_corrupt, transfer

_Tensor = torch.Tensor
# By function, the position and the name of the argument that it copies.
_RETURN_A_COPY: dict[Any, tuple[int, str]] = {
    _Tensor.to: (0, "self"),
    _Tensor.cuda: (0, "self"),
    _Tensor.type_as: (0, "self"),
    _Tensor.new_tensor: (1, "data"),
    torch.tensor: (0, "data"),
    torch.as_tensor: (0, "data"),
    torch.asarray: (0, "obj"),
}
_WRITE_INTO_SELF: dict[Any, tuple[int, str]] = {
    _Tensor.copy_: (1, "other"),
    _Tensor.__setitem__: (2, "value"),
}
_COPIES = _RETURN_A_COPY | _WRITE_INTO_SELF
_IN_PLACE = re.compile(r"[a-z]\w*_|__i\w+__|__setitem__")  # add_, __iadd__


class Detour(TorchFunctionMode):
    """Sends a pipeline's own copies through host memory, where the link between GPUs is corrupt.

    klein, for one, brings its VAE's statistics to the latents with ``.to()``, which no hook sees.
    """

    def __init__(self, via_host: bool) -> None:
        super().__init__()
        self.via_host = via_host

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            # Under a function mode, Dynamo cannot trace the method.
            return (torch.unflatten if func is _Tensor.unflatten else func)(*args, **kwargs)
        return self.run(func, args, kwargs)

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in _COPIES:
            return func(*args, **kwargs)
        position, name = _COPIES[func]

        def call_with(source: torch.Tensor) -> Any:
            if position < len(args):
                return func(*args[:position], source, *args[position + 1 :], **kwargs)
            return func(*args, **kwargs | {name: source})

        source = args[position] if position < len(args) else kwargs.get(name)
        if not isinstance(source, _Tensor) or source.is_cpu or source.is_meta:
            return func(*args, **kwargs)
        # An empty tensor shows where the copy would go, however the call spells that.
        empty = source.new_empty((0,) * max(1, source.dim()))
        target = args[0].device if func in _WRITE_INTO_SELF else call_with(empty).device
        between_gpus = target.type not in ("cpu", "meta") and target != source.device
        if between_gpus and (self.via_host or is_known_corrupt(source.device, target)):
            source = source.cpu()
        return call_with(source)


class Bridge(Detour):
    """Runs an operation that met two devices again, with its operands copied to one of them.

    A compiled graph cannot run an operation again, so compiled models go without it.
    """

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if self.via_host or any_link_is_corrupt():
                return super().run(func, args, kwargs)
            return func(*args, **kwargs)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError:  # each kernel words it differently, so the operands decide
            device = _meeting_device(func, args, kwargs)
            if device is None:
                raise
        args, kwargs = map_tensors(
            lambda t: t if t.device == device else transfer(t, device, self.via_host),
            (args, kwargs),
        )
        return func(*args, **kwargs)


def bridge_devices(*, via_host: bool = False) -> Bridge:
    """A ``with`` block in which code of your own may mix tensors from several devices."""
    return Bridge(via_host)


def _meeting_device(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    operands = list(tensors_in((args, kwargs)))
    devices = {tensor.device for tensor in operands}
    if len(devices) < 2 or torch.device("meta") in devices:
        return None
    # What is written to must stay, or the result would land in a copy.
    if written := list(tensors_in(kwargs.get("out"))):
        return written[0].device
    if _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
        return operands[0].device
    heaviest = max(operands, key=lambda t: (isinstance(t, nn.Parameter), not t.is_cpu, t.numel()))
    return heaviest.device


def is_compiled(model: nn.Module) -> bool:
    """Whether any part is: wrapped, compiled in place, or with a compiled method."""
    for module in model.modules():
        attributes = vars(module)
        if "_orig_mod" in module._modules or attributes.get("_compiled_call_impl"):
            return True
        if any(
            _is_compiled_method(attributes.get(name)) for name in ("forward", "encode", "decode")
        ):
            return True
    return False


def _is_compiled_method(method: Any) -> bool:
    is_wrapped = hasattr(method, "_torchdynamo_orig_callable")
    return is_wrapped and not getattr(method, "_torchdynamo_disable", False)


@contextlib.contextmanager
def explaining_compiled(name: str) -> Iterator[None]:
    """Explains the error that the bridge would have prevented."""
    try:
        yield
    except RuntimeError as error:
        if "on the same device" not in str(error):
            raise
        raise RoutingError(
            f"An operation met two devices between modules. route() repairs that only where "
            f"nothing is compiled, and {name} is. Leave it uncompiled, or drop the cache or "
            "patch that joins those tensors."
        ) from error
