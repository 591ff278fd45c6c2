"""The part of ``torch.distributed`` that the app calls, for virtual GPUs.

gloo carries the values. As under NCCL, an exchange runs on a stream of its own, which starts when
every rank has reached it, and other work must wait for it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.distributed import irecv, isend

from shardstudio.runtime.virtual import streams
from shardstudio.runtime.virtual.clock import clock, wait_until
from shardstudio.runtime.virtual.launches import accesses_of
from shardstudio.runtime.virtual.machine import machine
from shardstudio.runtime.virtual.tensor import WEIGHTLESS_FROM

__all__ = ["P2POp", "all_gather_object", "all_reduce", "batch_isend_irecv", "irecv", "isend"]

_LATENCY_SECONDS = 20e-6
_stream_of = functools.cache(streams.Stream)


class P2POp(NamedTuple):
    op: Any
    tensor: Any
    peer: int


class Work:
    """Holds its tensors until it is waited for."""

    def __init__(self, stream: streams.Stream, tensors: Sequence[torch.Tensor]) -> None:
        self._index, self._done, self._tensors = stream.index, stream.record_event(), tensors

    def wait(self) -> None:
        self._done.wait(streams.current(self._index))
        self._tensors = ()


def all_reduce(tensor: Any) -> None:
    if not _is_dropped(tensor):
        distributed.all_reduce(_values(tensor))
    count = distributed.get_world_size()
    _launch([tensor], [tensor], tensor.nbytes * 2 * (count - 1) / count).wait()


def batch_isend_irecv(operations: Sequence[P2POp]) -> list[Work]:
    carried = [(op, _values(op.tensor)) for op in operations if not _is_dropped(op.tensor)]
    for work in [op.op(values, op.peer) for op, values in carried]:
        work.wait()
    sent, received = ([op.tensor for op in operations if op.op is way] for way in (isend, irecv))
    size_bytes = max(sum(tensor.nbytes for tensor in tensors) for tensors in (sent, received))
    return [_launch(sent, received, size_bytes)]


def all_gather_object(objects: list[Any], own: Any, group: Any) -> None:
    distributed.all_gather_object(objects, own, group)
    wait_until(_latest(clock.now))


def _launch(reads: list[Any], writes: list[Any], size_bytes: float) -> Work:
    tensors = reads + writes
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Tensors must be contiguous")
    index = tensors[0].device.index
    stream, engine, seconds = _stream_of(index), None, 0.0
    stream.wait_stream(streams.current(index))
    if machine.speeds:
        stream.idle_at = _latest(stream.idle_at)
        engine = machine.card(index).receiving
        seconds = _LATENCY_SECONDS + size_bytes / machine.speeds.link_bytes_per_second
    stream.launch(accesses_of(reads), accesses_of(writes), engine, seconds)
    return Work(stream, tensors)


def _latest(moment: float) -> float:
    """Of all ranks."""
    moments = torch.tensor(moment, dtype=torch.float64)
    distributed.all_reduce(moments, distributed.ReduceOp.MAX)
    return moments.item()


def _is_dropped(tensor: torch.Tensor) -> bool:
    """By size alone, so that the ranks agree."""
    return machine.weightless and tensor.numel() >= WEIGHTLESS_FROM


def _values(tensor: Any) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.host.is_meta else tensor.host
