"""Lets an operation that meets two devices run, by copying its operands to one of them.

Hooks see only what passes in and out of modules. A replaced ``forward``, a step cache or a
callback joins tensors in between, at places that cannot be known beforehand.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .containers import map_tensors, tensors_in
from .detour import Detour
from .links import any_link_is_corrupt, transfer

_IN_PLACE = re.compile(r"[a-z]\w*_|__i\w+__|__setitem__")  # add_, __iadd__


class Bridge(Detour):
    """Beside the detour, it acts only after an operation has failed."""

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
