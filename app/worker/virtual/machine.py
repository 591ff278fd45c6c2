"""The books of the virtual GPUs: memory, arithmetic and traffic."""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch


@dataclass
class VirtualCard:
    total_bytes: int
    allocated_bytes: int = 0
    peak_bytes: int = 0
    flops: int = 0
    fraction: float = 1.0  # of the total, that this process may take
    reserved_bytes: int = 0  # as a caching allocator would: the most since its cache was emptied


@dataclass
class Machine:
    cards: list[VirtualCard] = field(default_factory=list)
    weightless: bool = False
    copied_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Direct copies over these (source, target) links arrive as zeros, as on some real hosts.
    corrupt_links: set[tuple[int, int]] = field(default_factory=set)
    _charged: set[int] = field(default_factory=set)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def card(self, index: int) -> VirtualCard:
        if not 0 <= index < len(self.cards):
            raise RuntimeError(f"vgpu error: invalid device ordinal {index}")
        return self.cards[index]

    def reset_counters(self) -> None:
        self.copied_bytes.clear()
        for card in self.cards:
            card.peak_bytes, card.flops = card.allocated_bytes, 0

    def charge(self, storage: torch.UntypedStorage, index: int) -> None:
        """Count a storage against a card until its last view dies."""
        key = storage._cdata
        if key in self._charged:
            return
        card, size = self.card(index), storage.nbytes()
        with self._lock:
            free = max(0, round(card.fraction * card.total_bytes) - card.allocated_bytes)
            if size > free:
                raise torch.OutOfMemoryError(
                    f"vgpu out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU {index} "
                    f"has a total capacity of {card.total_bytes / 2**20:.2f} MiB of which "
                    f"{free / 2**20:.2f} MiB is free."
                )
            self._charged.add(key)
            card.allocated_bytes += size
            card.peak_bytes = max(card.peak_bytes, card.allocated_bytes)
            card.reserved_bytes = max(card.reserved_bytes, card.allocated_bytes)
        weakref.finalize(storage, self._release, key, card, size).atexit = False

    def _release(self, key: int, card: VirtualCard, size: int) -> None:
        with self._lock:
            self._charged.discard(key)
            card.allocated_bytes -= size


machine = Machine()
