"""A lock for each card, so that the pictures in flight run on it one at a time."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from shardstudio.errors import StopRequested
from shardstudio.runtime.devices import finish, new_lock, now, run_on_cores


@dataclass
class Holder:
    """One picture. It holds one card at a time, so none can deadlock."""

    stop: threading.Event | None
    busy_seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    card: int | None = None
    since: float = 0.0


class DeviceLocks:
    def __init__(self, devices: Mapping[int, torch.device]) -> None:
        self._devices = devices
        self._locks = {card: new_lock() for card in devices}
        self._thread = threading.local()

    def guard(self, module: nn.Module, card: int) -> None:
        module.register_forward_pre_hook(lambda *_: self.acquire(card))

    @contextlib.contextmanager
    def picture(self, stop: threading.Event | None) -> Iterator[Holder]:
        self._thread.holder = holder = Holder(stop)
        try:
            yield holder
        finally:
            self.release()
            del self._thread.holder

    def acquire(self, card: int) -> None:
        holder: Holder = self._thread.holder
        if holder.stop and holder.stop.is_set():
            raise StopRequested
        if holder.card != card:
            self.release()
            self._locks[card].acquire()
            if self._devices[card].type == "cpu":
                run_on_cores([card])
            holder.card, holder.since = card, now()

    @property
    def held(self) -> int:
        """This thread's card."""
        return self._thread.holder.card

    def release(self, *, wait: bool = True) -> None:
        """A card is free when its work is done. Without ``wait``, it is once that is queued."""
        holder: Holder = self._thread.holder
        if (card := holder.card) is None:
            return
        try:
            if wait:
                finish(self._devices[card])
        finally:
            holder.busy_seconds[card] += now() - holder.since
            holder.card = None
            self._locks[card].release()
