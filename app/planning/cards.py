"""The GPUs that a plan is made for, real or assumed."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from app.errors import BadInput
from app.settings import Hardware
from app.units import GIB, MIB

Backend = Literal["cuda", "vgpu", "cpu"]  # with "cpu" a card is a core, for benchmarks
DEFAULT_RESERVE_BYTES = GIB


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    total_bytes: int
    used_bytes: int = 0  # by other programs
    capability: tuple[int, int] = (8, 6)
    flops: float = 60e12  # sustained, per second; an A10's unless measured
    uuid: str | None = None  # only a real card has one
    unusable: str | None = None  # why torch cannot run on it, with the remedy
    host_bytes_per_second: float = 8e9  # from host memory
    measured: bool = False  # both of its speeds


@dataclass(frozen=True)
class Link:
    """Direct copies from one card to another."""

    sound: bool
    bytes_per_second: float  # through host memory, if it is not sound


@dataclass(frozen=True)
class Host:
    cards: tuple[Card, ...]
    backend: Backend = "cuda"
    link_bytes_per_second: float = 4e9  # for a pair that is not in `links`: a slow PCIe link
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)  # by (source, target)
    # Bytes a second that each of these cards sends in an all-reduce, where that was timed.
    collectives: Mapping[frozenset[int], float] = field(default_factory=dict)
    no_peer_access: bool = False  # NCCL failed its self-test with it
    no_collectives: str | None = None  # why `auto` must not use several processes for a picture
    memory_bytes: int | None = None  # of host memory, that workers may take; None if unknown
    fault: str | None = None  # why torch cannot use this machine's real GPUs, with the remedy
    left_out: tuple[int, ...] = ()  # by `selected`; a cap may still name them

    @property
    def measured(self) -> bool:
        """Whether every card's speeds, and every pair's, are measurements."""
        pairs = itertools.permutations((card.index for card in self.cards), 2)
        return all(card.measured for card in self.cards) and all(p in self.links for p in pairs)

    def link_speed(self, source: int, target: int) -> float:
        link = self.links.get((source, target))
        return link.bytes_per_second if link else self.link_bytes_per_second

    def collective_speed(self, cards: Iterable[int]) -> float:
        """Until it is timed, that of the slowest copy, which it is unlikely to beat."""
        group = frozenset(cards)
        copies = itertools.starmap(self.link_speed, itertools.permutations(group, 2))
        return self.collectives.get(group) or min(copies)

    def allows_peer_access(self, cards: Iterable[int], via_host: bool) -> bool:
        links = (self.links.get(pair) for pair in itertools.permutations(cards, 2))
        return not (via_host or self.no_peer_access) and all(link.sound for link in links if link)

    def device(self, index: int) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{index}"

    def selected(self, hardware: Hardware) -> "Host":
        known = [card.index for card in self.cards]
        chosen = known if hardware.gpus is None else hardware.gpus
        for setting, indices, allowed in (
            ("gpus", chosen, known),
            ("cap", hardware.cap, sorted([*known, *self.left_out])),
            ("pin", hardware.pin.values(), chosen),
        ):
            for index in indices:
                if index not in allowed:
                    listed = ", ".join(map(str, allowed))
                    raise BadInput(f"{setting} names GPU {index}. The GPUs are {listed}.")
        cards = tuple(card for card in self.cards if card.index in chosen)
        if unusable := next((card for card in cards if card.unusable), None):
            raise BadInput(f"{unusable.unusable} Or leave GPU {unusable.index} out, with --gpus.")
        others = (index for index in known if index not in chosen)
        return replace(self, cards=cards, left_out=(*self.left_out, *others))

    def reserve_bytes(self, hardware: Hardware) -> int:
        if hardware.reserve is not None:
            return hardware.reserve
        return DEFAULT_RESERVE_BYTES if self.backend == "cuda" else 0

    def budget_bytes(self, card: Card, hardware: Hardware) -> int:
        """A cap bounds all that the app takes on a card, so the reserve comes out of it."""
        free = card.total_bytes - card.used_bytes
        return max(0, min(free, hardware.cap.get(card.index, free)) - self.reserve_bytes(hardware))


def assumed(sizes_bytes: Sequence[int], backend: Backend = "cuda") -> Host:
    name = {"cuda": "Assumed GPU", "vgpu": "Virtual GPU", "cpu": "CPU core"}[backend]
    flops = Card.flops if backend == "cuda" else 5e10
    cards = (Card(index, name, size, flops=flops) for index, size in enumerate(sizes_bytes))
    return Host(tuple(cards), backend)


def _tier(count: int, name: str, mib: int, tflops: float, link: float = 4e9) -> Host:
    cards = (Card(index, name, mib * MIB, flops=tflops * 1e12) for index in range(count))
    return Host(tuple(cards), link_bytes_per_second=link)


# The multi-GPU hardware of Hugging Face Spaces. Speeds and links are estimates.
PRESETS = {
    "a10g-largex2": _tier(2, "A10G", 22731, 60),
    "a10g-largex4": _tier(4, "A10G", 22731, 60),
    "l4x4": _tier(4, "L4", 22731, 45),
    "l40sx4": _tier(4, "L40S", 45458, 150),
    "l40sx8": _tier(8, "L40S", 45458, 150),
    "a100x4": _tier(4, "A100", 81152, 180, link=150e9),
    "a100x8": _tier(8, "A100", 81152, 180, link=150e9),
}
