"""Sends a pipeline's own copies through host memory, where the link between two GPUs is corrupt.

klein, for one, brings its VAE's statistics to the latents with ``.to()``, which no hook sees.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .links import is_known_corrupt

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


class Detour(TorchFunctionMode):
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
