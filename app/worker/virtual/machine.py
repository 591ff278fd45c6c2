"""The books of the virtual GPUs: memory, arithmetic, traffic and time."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch

from app.planning import Host
from app.worker.virtual import streams
from app.worker.virtual.clock import Engine
from app.worker.virtual.streams import Accesses


@dataclass
class VirtualCard:
    total_bytes: int
    allocated_bytes: int = 0
    peak_bytes: int = 0
    flops: int = 0
    fraction: float = 1.0  # of the total, that this process may take
    reserved_bytes: int = 0  # as a caching allocator would: the most since its cache was emptied
    computing: Engine = field(default_factory=Engine)
    receiving: Engine = field(default_factory=Engine)
    sending: Engine = field(default_factory=Engine)


@dataclass
class Machine:
    cards: list[VirtualCard] = field(default_factory=list)
    weightless: bool = False
    copied_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Direct copies over these (source, target) links arrive as zeros, as on some real hosts.
    corrupt_links: set[tuple[int, int]] = field(default_factory=set)
    speeds: Host | None = None  # of the cards and links that the clock simulates, if it runs
    can_pin: bool = True
    _charged: dict[int, Accesses] = field(default_factory=dict)

    def card(self, index: int) -> VirtualCard:
        if not 0 <= index < len(self.cards):
            raise RuntimeError(f"vgpu error: invalid device ordinal {index}")
        return self.cards[index]

    def reset_counters(self) -> None:
        self.copied_bytes.clear()
        for card in self.cards:
            card.peak_bytes, card.flops = card.allocated_bytes, 0

    def charge(self, storage: torch.UntypedStorage, index: int) -> Accesses:
        """Count a storage against a card until its last view dies."""
        key = storage._cdata
        if known := self._charged.get(key):
            return known
        card, size = self.card(index), storage.nbytes()
        with streams.lock:
            free = max(0, round(card.fraction * card.total_bytes) - card.allocated_bytes)
            if size > free:
                raise torch.OutOfMemoryError(
                    f"vgpu out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU {index} "
                    f"has a total capacity of {card.total_bytes / 2**20:.2f} MiB of which "
                    f"{free / 2**20:.2f} MiB is free."
                )
            accesses = self._charged[key] = Accesses(streams.current(index))
            card.allocated_bytes += size
            card.peak_bytes = max(card.peak_bytes, card.allocated_bytes)
            card.reserved_bytes = max(card.reserved_bytes, card.allocated_bytes)
        weakref.finalize(storage, self._release, key, card, size).atexit = False
        return accesses

    def _release(self, key: int, card: VirtualCard, size: int) -> None:
        with streams.lock:
            self._charged.pop(key).free()
            card.allocated_bytes -= size


machine = Machine()
