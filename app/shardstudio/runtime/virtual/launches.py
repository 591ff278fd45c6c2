"""Puts kernels and copies on their streams, with the waits and the times that CUDA gives them."""

from collections.abc import Sequence
from typing import Any

import torch

from shardstudio.runtime.kernels import INT8_LINEAR
from shardstudio.runtime.operations import ATTENTION, aten, touched_bytes
from shardstudio.runtime.virtual import streams
from shardstudio.runtime.virtual.clock import clock
from shardstudio.runtime.virtual.machine import machine
from shardstudio.runtime.virtual.streams import Accesses

_KERNEL_SECONDS, _COPY_SECONDS = 3e-6, 1e-5  # the least that each takes
_PAGEABLE_SHARE = 0.5  # of the speed from pinned memory
_HOST_COPY_BYTES_PER_SECOND = 12e9  # an estimate, from the file cache into pinned memory


def accesses_of(tensors: Sequence[Any]) -> list[Accesses]:
    """Ordinary host tensors have none."""
    return [tensor.accesses for tensor in tensors if hasattr(tensor, "accesses")]


def kernel(
    index: int,
    operation: Any,
    reads: Sequence[torch.Tensor],
    writes: Sequence[torch.Tensor],
    flops: int = 0,
) -> None:
    """It takes as long as its arithmetic or its memory traffic, whichever is longer."""
    engine, seconds = None, 0.0
    if machine.speeds:
        card, engine = machine.speeds.card(index), machine.card(index).computing
        moved = touched_bytes(tensor for tensor in (*reads, *writes) if not tensor.is_cpu)
        seconds = max(_KERNEL_SECONDS, moved / card.memory_bytes_per_second)
        if flops:
            dtype = str(reads[0].dtype).removeprefix("torch.")
            rate = card.product_flops(dtype, convolution=operation is aten.convolution.default)
            rate = card.attention_flops(dtype) if operation is ATTENTION else rate
            rate = card.int8_flops if operation is INT8_LINEAR else rate
            seconds = max(seconds, flops / rate)
    streams.current(index).launch(accesses_of(reads), accesses_of(writes), engine, seconds)


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    if target.is_cpu and source.is_cpu:
        for accesses in accesses_of([target, source]):
            accesses.use_on_host()
        clock.now += target.nbytes / _HOST_COPY_BYTES_PER_SECOND
    elif target.is_cpu or source.is_cpu:
        _over_the_host_link(target, source, non_blocking)
    elif target.device == source.device:
        kernel(target.device.index, aten.copy_.default, [source], [target])
    else:
        _between_cards(target, source)


def _over_the_host_link(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    on_host, on_card = (target, source) if target.is_cpu else (source, target)
    index, is_pinned = on_card.device.index, bool(accesses_of([on_host]))
    engine, seconds = None, 0.0
    if machine.speeds:
        engine = machine.card(index).sending if target.is_cpu else machine.card(index).receiving
        rate = machine.speeds.card(index).pinned_bytes_per_second
        seconds = _COPY_SECONDS + target.nbytes / (rate if is_pinned else _PAGEABLE_SHARE * rate)
    stream = streams.current(index)
    stream.launch(accesses_of([source]), accesses_of([target]), engine, seconds)
    if not (non_blocking and is_pinned):
        stream.synchronize()


def _between_cards(target: torch.Tensor, source: torch.Tensor) -> None:
    """The current streams of both cards wait for each other."""
    sender, receiver = (streams.current(tensor.device.index) for tensor in (source, target))
    engine, seconds = None, 0.0
    if machine.speeds:
        engine = machine.card(receiver.index).receiving
        rate = machine.speeds.link_speed(sender.index, receiver.index)
        seconds = _COPY_SECONDS + target.nbytes / rate
    sender.wait_stream(receiver)
    sender.launch(accesses_of([source]), accesses_of([target]), engine, seconds)
    receiver.wait_stream(sender)
