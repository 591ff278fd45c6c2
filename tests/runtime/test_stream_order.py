"""The virtual GPUs' order check and clock."""

import contextlib

import pytest
import torch

from shardstudio.planning import named_host
from shardstudio.runtime import devices, virtual
from shardstudio.runtime.virtual import StreamRace

CARD = "vgpu:0"


def raises_unless(is_ordered, words):
    return contextlib.nullcontext() if is_ordered else pytest.raises(StreamRace, match=words)


@pytest.mark.parametrize("wait", [None, "event", "stream", "host"])
def test_a_read_must_wait_for_another_streams_write(machine, wait):
    side, own = torch.vgpu.Stream(CARD), torch.vgpu.current_stream(CARD)
    with torch.vgpu.stream(side):
        written = torch.ones(4, device=CARD)
    {
        None: lambda: None,
        "event": lambda: side.record_event().wait(own),
        "stream": lambda: own.wait_stream(side),
        "host": side.synchronize,
    }[wait]()
    with raises_unless(wait, "reads what another"):
        assert written.sum().item() == 4


def test_an_event_orders_only_what_came_before_it(machine):
    side = torch.vgpu.Stream(CARD)
    with torch.vgpu.stream(side):
        early, event = torch.ones(4, device=CARD), side.record_event()
        late = torch.ones(4, device=CARD)
    event.wait(torch.vgpu.current_stream(CARD))
    assert early.sum().item() == 4
    with pytest.raises(StreamRace):
        late.sum()


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_write_must_wait_for_another_streams_read(machine, is_ordered):
    side, own = torch.vgpu.Stream(CARD), torch.vgpu.current_stream(CARD)
    shared = torch.ones(4, device=CARD)
    side.wait_stream(own)
    with torch.vgpu.stream(side):
        shared.sum()
    if is_ordered:
        own.wait_stream(side)
    with raises_unless(is_ordered, "overwrites"):
        assert shared.zero_().tolist() == [0] * 4


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_another_stream_uses_needs_record_stream(machine, is_recorded):
    side, lent = torch.vgpu.Stream(CARD), torch.ones(4, device=CARD)
    side.wait_stream(torch.vgpu.current_stream(CARD))
    with torch.vgpu.stream(side):
        lent.sum()
    if is_recorded:
        lent.record_stream(side)
    del lent
    with raises_unless(is_recorded, "freed"):
        assert torch.ones(1, device=CARD).item() == 1


@pytest.mark.parametrize("is_ordered", [False, True])
def test_the_host_must_not_refill_pinned_memory_during_its_transfer(machine, is_ordered):
    pinned = virtual.pinned(torch.ones(4))
    sent = pinned.to(CARD, non_blocking=True)
    if is_ordered:
        devices.finish(sent.device)
    with raises_unless(is_ordered, "pinned memory"):
        pinned.copy_(torch.zeros(4))
        assert sent.tolist() == [1] * 4


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_on_the_clock_a_transfer_runs_under_arithmetic_only_on_another_stream(on_a_side_stream):
    host = named_host("a10")
    virtual.install([2**34], weightless=True, speeds=host)
    square = torch.empty(8192, 8192, dtype=torch.bfloat16, device=CARD)
    pinned = virtual.pinned(torch.empty(square.shape, dtype=square.dtype))
    stream = torch.vgpu.Stream(CARD) if on_a_side_stream else torch.vgpu.current_stream(CARD)
    square @ square
    with torch.vgpu.stream(stream):
        pinned.to(CARD, non_blocking=True)
    torch.vgpu.synchronize()
    seconds, times = devices.now(), (2 * 8192**3 / 70e12, pinned.nbytes / 12e9)
    virtual.install([])
    assert seconds == pytest.approx(max(times) if on_a_side_stream else sum(times), rel=0.01)
