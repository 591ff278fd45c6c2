"""What only the Python stack can tell: who is calling, and whether a call is still running."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch


def frames(package: str = "") -> Iterator[FrameType]:
    """This thread's running frames whose code is in ``package``, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(package):
            yield frame


def pipeline_device() -> torch.device | None:
    """The device of the pipeline whose method is running, routed or not."""
    for frame in frames("diffusers.pipelines."):
        caller: Any = frame.f_locals.get("self")
        if hasattr(type(caller), "_execution_device"):
            return caller._execution_device
    return None
