"""Copies weights from host memory to a device, and casts them there."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from shardstudio.planning.cost.weights import STAGING_BUFFERS, STAGING_BYTES
from shardstudio.runtime import devices

Slices = Sequence[torch.Tensor]  # one weight, or parts of it that join along the second dimension


def joined_shape(slices: Slices) -> torch.Size:
    first = slices[0]
    if len(slices) == 1:
        return first.shape
    return torch.Size((len(first), sum(part.shape[1] for part in slices), *first.shape[2:]))


def upload(slices: Slices, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A new tensor. On a GPU it is filled in the order of the current stream."""
    joined = torch.empty(joined_shape(slices), device=device, dtype=dtype)
    upload_into(joined, slices)
    return joined


def upload_into(joined: torch.Tensor, slices: Slices) -> None:
    targets = [joined]
    if len(slices) > 1:
        targets = list(joined.split([part.shape[1] for part in slices], dim=1))
    for target, source in zip(targets, slices, strict=True):
        if source.is_cpu and not (target.is_cpu or target.is_meta):
            staging(target.device).copy(target, source)
        else:
            target.copy_(source)


class Staging:
    """Pinned buffers that are used in turn, so that one is filled while another is sent.

    The driver copies from a mapped file many times slower than from memory, if the file is cold.
    """

    def __init__(self, buffers: Sequence[torch.Tensor], fault: str | None = None) -> None:
        self._buffers, self.fault = list(buffers), fault  # why they are not pinned
        self._sent: list[Any] = [None] * len(buffers)  # events
        self._next = 0
        self._lock = threading.Lock()
        self._view = functools.cache(self._new_view)  # a model has few shapes, and many weights

    def _new_view(self, index: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        return self._buffers[index][: shape.numel() * dtype.itemsize].view(dtype).view(shape)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if source.nbytes <= len(self._buffers[0]):
            with self._lock:
                self._send(target, source)
            return
        row_bytes = source.nbytes // len(source)
        rows = len(self._buffers[0]) // row_bytes
        if not rows:  # one row is larger than a buffer
            for target_row, source_row in zip(target, source, strict=True):
                self.copy(target_row, source_row)
            return
        with self._lock:
            for start in range(0, len(source), rows):
                self._send(target[start : start + rows], source[start : start + rows])

    def _send(self, target: torch.Tensor, source: torch.Tensor) -> None:
        index = self._next
        self._next = (index + 1) % len(self._buffers)
        if sent := self._sent[index]:
            sent.synchronize()
        staged = self._view(index, source.dtype, source.shape)
        staged.copy_(source)
        if staged.dtype != target.dtype:  # a copy that also casts may do so on the host
            staged = staged.to(target.device, non_blocking=True)
        target.copy_(staged, non_blocking=True)
        self._sent[index] = devices.mark(target.device)


@functools.cache
def staging(device: torch.device) -> Staging:
    buffers = [torch.empty(STAGING_BYTES, dtype=torch.uint8) for _ in range(STAGING_BUFFERS)]
    try:
        return Staging([devices.pinned(buffer, device) for buffer in buffers])
    except RuntimeError as error:
        return Staging(buffers, fault=str(error).splitlines()[0])
