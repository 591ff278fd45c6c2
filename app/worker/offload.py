"""Weights that exist in computable form only during their module's call.

This serves both streaming from host memory and fp8 storage.
"""

import threading
from typing import Any

import torch
from torch import nn

from app.planning.storage import PLAIN, Storage
from app.routing import runs_on
from app.worker.storage import widened_dtype
from app.worker.upload import Slices, joined_shape, upload

_STREAMED = "_streamed_weights"


def keep_on_host(layer: nn.Module, name: str, slices: Slices) -> None:
    """Record where a stand-in's values are."""
    vars(layer).setdefault(_STREAMED, {})[name] = slices


def stand_in(slices: Slices, dtype: torch.dtype) -> torch.Tensor:
    """Takes a streamed weight's place between calls, in no memory.

    The values keep their file's dtype, but pipelines and peft read the dtype of the computation
    off the parameters. It is NaN, so that computing with it cannot go unnoticed.
    """
    return torch.tensor(float("nan")).to(dtype).expand(joined_shape(slices))


class _Replaced(threading.local):
    """By thread, since ``leave`` also runs for a picture that was stopped before it arrived."""

    def __init__(self) -> None:
        self.entries: list[tuple[dict[str, Any], str, torch.Tensor]] = []


def load_for_each_call(
    module: nn.Module, device: torch.device, dtype: torch.dtype, storage: Storage = PLAIN
) -> None:
    """Only one thread may be in the module at a time, which its card's lock ensures."""
    replaced = _Replaced()

    def computable(layer: nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
        wide = widened_dtype(storage, tensor, dtype)
        if slices := vars(layer).get(_STREAMED, {}).get(name):
            return upload(slices, device, wide)
        return tensor.to(wide) if tensor.device == device else upload([tensor], device, wide)

    def arrive(*_: Any) -> None:
        for layer in module.modules():  # looked up anew, as a LoRA adds layers
            tables: tuple[dict[str, Any], ...] = layer._parameters, layer._buffers
            for table in tables:
                for name, tensor in table.items():
                    if tensor is not None:
                        replaced.entries.append((table, name, tensor))
                        table[name] = computable(layer, name, tensor)

    def leave(*_: Any) -> None:
        while replaced.entries:
            table, name, tensor = replaced.entries.pop()
            table[name] = tensor

    runs_on(module, device)
    module.register_forward_pre_hook(arrive)
    module.register_forward_hook(leave, always_call=True)
