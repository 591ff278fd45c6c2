"""The books of the virtual GPUs: memory, arithmetic, traffic and time."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from shardstudio.planning import Host
from shardstudio.runtime.virtual import streams
from shardstudio.runtime.virtual.clock import Engine
from shardstudio.runtime.virtual.streams import Accesses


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


class _Allocation(weakref.ref[torch.UntypedStorage]):
    """Lighter than ``weakref.finalize``, which would be a fifth of an operation's cost."""

    __slots__ = ("accesses", "address", "card", "size")
    accesses: Accesses
    address: int
    card: VirtualCard
    size: int


@dataclass
class Machine:
    cards: list[VirtualCard] = field(default_factory=list)
    weightless: bool = False
    copied_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Direct copies over these (source, target) links arrive as zeros, as on some real hosts.
    corrupt_links: set[tuple[int, int]] = field(default_factory=set)
    speeds: Host | None = None  # of the cards and links that the clock simulates, if it runs
    can_pin: bool = True
    _charged: dict[int, _Allocation] = field(default_factory=dict)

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
        address = storage._cdata
        if known := self._charged.get(address):
            return known.accesses
        card, size = self.card(index), storage.nbytes()
        with streams.lock:
            free = round(card.fraction * card.total_bytes) - card.allocated_bytes
            if size and size > free:
                raise torch.OutOfMemoryError(
                    f"vgpu out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU {index} "
                    f"has a total capacity of {card.total_bytes / 2**20:.2f} MiB of which "
                    f"{max(0, free) / 2**20:.2f} MiB is free."
                )
            new = self._charged[address] = _Allocation(storage, self._release)
            new.address, new.card, new.size = address, card, size
            new.accesses = Accesses(streams.current(index))
            card.allocated_bytes += size
            if card.allocated_bytes > card.peak_bytes:
                card.peak_bytes = card.allocated_bytes
            if card.allocated_bytes > card.reserved_bytes:
                card.reserved_bytes = card.allocated_bytes
        return new.accesses

    def _release(self, allocation: Any) -> None:
        with streams.lock:
            self._charged.pop(allocation.address).accesses.free()
            allocation.card.allocated_bytes -= allocation.size


machine = Machine()
