"""Streams and events, and the check that work on different streams is ordered.

Values are computed at once, in program order, so a missing wait cannot spoil a picture here as it
would on real cards. It raises ``StreamRace`` instead. Each stream counts its operations, and knows
how far every other stream had got when it last waited for it.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardstudio.runtime.virtual.clock import LAUNCH_SECONDS, Engine, clock, last_task, wait_until

Counts = dict["Stream", int]

lock = threading.RLock()
_finished: Counts = {}  # as far as the host has waited
_all: weakref.WeakSet["Stream"] = weakref.WeakSet()
_defaults: dict[int, "Stream"] = {}


class _Current(threading.local):
    def __init__(self) -> None:
        self.by_card: dict[int, Stream] = {}


_current = _Current()


class StreamRace(Exception):
    """On real cards, the result would depend on which of two operations comes first.

    It is no RuntimeError, so that code which recovers from a card's errors cannot hide it.
    """


@dataclass(eq=False, slots=True)
class Accesses:
    """To one allocation."""

    pool: "Stream | None"  # whose later allocations may reuse it; None for pinned host memory
    write: "tuple[Stream, int] | None" = None
    uses: Counts = field(default_factory=dict)
    recorded: "tuple[Stream, ...]" = ()  # by record_stream

    def free(self) -> None:
        for stream, count in self.uses.items():
            if stream is self.pool or stream in self.recorded:
                continue
            if self.pool and not self.pool.follows(stream, count):
                self.pool.freed_early.append((stream, count))

    def use_on_host(self) -> None:
        if any(_finished.get(stream, 0) < count for stream, count in self.uses.items()):
            raise StreamRace("the host uses pinned memory while a copy may be using it")


class Stream:
    def __init__(self, device: Any) -> None:
        self.index = index_of(device)
        self.counts: Counts = {self: 0}
        self.idle_at = 0.0
        self.freed_early: list[tuple[Stream, int]] = []
        _all.add(self)

    def follows(self, other: "Stream", count: int) -> bool:
        return self.counts.get(other, 0) >= count or _finished.get(other, 0) >= count

    def launch(
        self,
        reads: Sequence[Accesses],
        writes: Sequence[Accesses],
        engine: Engine | None = None,
        seconds: float = 0.0,
    ) -> None:
        with lock:
            self._check(reads, writes)
            self.counts[self] = count = self.counts[self] + 1
            for accesses in reads:
                accesses.uses[self] = count
            for accesses in writes:
                accesses.uses[self], accesses.write = count, (self, count)
            if engine:
                clock.now += LAUNCH_SECONDS
                self.idle_at = engine.book(max(clock.now, self.idle_at), seconds)

    def _check(self, reads: Sequence[Accesses], writes: Sequence[Accesses]) -> None:
        for accesses in reads:
            if (write := accesses.write) and write[0] is not self and not self.follows(*write):
                raise StreamRace("a stream reads what another may still be writing")
        for accesses in writes:
            if accesses.uses:
                if not all(self.follows(*use) for use in accesses.uses.items()):
                    raise StreamRace("a stream overwrites what another may still be using")
            elif self.freed_early:  # a new allocation, which could be that memory
                freed, self.freed_early = self.freed_early, []
                if not all(self.follows(*use) for use in freed):
                    raise StreamRace("memory was freed while another stream may be using it")

    def record_event(self) -> "Event":
        event = Event()
        event.record(self)
        return event

    def wait_stream(self, other: "Stream") -> None:
        other.record_event().wait(self)

    def synchronize(self) -> None:
        self.record_event().synchronize()


class Event:
    def __init__(self) -> None:
        self.moment = 0.0
        self._counts: Counts = {}

    def record(self, stream: Stream) -> None:
        with lock:
            self.moment, self._counts = max(clock.now, stream.idle_at), dict(stream.counts)

    def wait(self, stream: Stream) -> None:
        with lock:
            stream.idle_at = max(stream.idle_at, self.moment)
            _advance(stream.counts, self._counts)

    def synchronize(self) -> None:
        wait_until(self.moment)
        with lock:
            _advance(_finished, self._counts)


def _advance(counts: Counts, other: Counts) -> None:
    for stream, count in other.items():
        counts[stream] = max(count, counts.get(stream, 0))


def index_of(device: Any) -> int:
    return device if isinstance(device, int) else torch.device(device).index or 0


def current(index: int) -> Stream:
    stream = _current.by_card.get(index) or _defaults.get(index)
    return stream or _defaults.setdefault(index, Stream(index))


@contextlib.contextmanager
def using(stream: Stream) -> Iterator[None]:
    before = _current.by_card
    _current.by_card = before | {stream.index: stream}
    try:
        yield
    finally:
        _current.by_card = before


def synchronize(index: int) -> None:
    for stream in [stream for stream in _all if stream.index == index]:
        stream.synchronize()


def reset() -> None:
    """For new cards. Work on the old ones counts as finished."""
    for stream in list(_all):
        stream.synchronize()
        stream.idle_at = 0.0
    clock.now = last_task.ended = 0.0
