"""The GPUs that a plan is made for, real or assumed."""

import itertools
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from shardstudio.errors import BadInput
from shardstudio.settings import COMPONENT_LABELS, Hardware, setting_text
from shardstudio.system import System
from shardstudio.units import GIB

Backend = Literal["cuda", "vgpu", "cpu"]  # with "cpu" a card is a core, for benchmarks
Trial = tuple[str, str, frozenset[int]]
Measured = Annotated[float, Field(gt=0, allow_inf_nan=False)]  # checked when it is read back
DEFAULT_RESERVE_BYTES = GIB
INT8_KERNEL = "int8_linear"
NO_NCCL = "torch has none for Windows"
_PIPE_BYTES_PER_SECOND = 3e8  # an estimate, with the pickling and the copies to and from a card
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX|\bT\d{3}")


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    total_bytes: int
    used_bytes: int = 0  # by other programs
    capability: tuple[int, int] = (8, 6)
    flops: float = 70e12  # a second, in large 16-bit matrix products; an A10's unless given
    uuid: str | None = None  # only a real card has one
    unusable: str | None = None  # why torch cannot run on it, with the remedy
    host_bytes_per_second: float = 12e9  # from a mapped file, through pinned buffers
    pinned_bytes_per_second: float = 12e9  # each way, between it and pinned host memory
    measured: bool = False  # all of its speeds
    failed_kernels: tuple[tuple[str, str], ...] = ()  # the name of each, and its fault
    drives_monitor: bool = False
    driver_bytes: int | None = None  # what Windows lets one process keep on it
    adapter: int | None = None  # its LUID, by which Windows knows it
    # Its other speeds, in relation to `flops`.
    attention_share: float = 0.86
    float32_share: float = 0.26
    int8_share: float = 2.0
    flops_per_byte: float = 146  # in the time that one byte of its memory is read or written

    def product_flops(self, dtype: str, *, convolution: bool = False) -> float:
        if dtype != "float32":
            return self.flops
        has_tf32 = convolution and self.capability >= (8, 0)
        return self.flops * (0.5 if has_tf32 else self.float32_share)

    def attention_flops(self, dtype: str) -> float:
        return self.flops * (self.float32_share if dtype == "float32" else self.attention_share)

    def failing(self, faults: Mapping[str, str]) -> "Card":
        """With these kernels too among those that it does not use."""
        return replace(self, failed_kernels=tuple({**dict(self.failed_kernels), **faults}.items()))

    @property
    def has_bfloat16(self) -> bool:
        """Older cards claim it, but emulate it, and have no fused attention for it."""
        return self.capability >= (8, 0)

    @property
    def has_int8_cores(self) -> bool:
        if self.capability == (7, 5):
            return not _TURING_WITHOUT_TENSOR_CORES.search(self.name)
        return self.capability > (7, 5)

    @property
    def multiplies_in_int8(self) -> bool:
        return self.has_int8_cores and INT8_KERNEL not in dict(self.failed_kernels)

    @property
    def int8_flops(self) -> float:
        return self.flops * self.int8_share

    @property
    def memory_bytes_per_second(self) -> float:
        return self.flops / self.flops_per_byte


class CardSpeeds(NamedTuple):
    """The fields of a Card that are measured."""

    flops: Measured
    host_bytes_per_second: Measured
    attention_share: Measured
    float32_share: Measured
    flops_per_byte: Measured
    int8_share: Measured
    pinned_bytes_per_second: Measured

    @classmethod
    def of(cls, card: Card) -> "CardSpeeds":
        return cls(*(getattr(card, name) for name in cls._fields))

    def given_to(self, card: Card) -> Card:
        return replace(card, measured=True, **self._asdict())


@dataclass(frozen=True)
class Link:
    """Direct copies from one card to another."""

    sound: bool
    bytes_per_second: Measured  # through host memory, if it is not sound


@dataclass(frozen=True)
class Host:
    cards: tuple[Card, ...]
    backend: Backend = "cuda"
    link_bytes_per_second: float = 5e9  # for a pair that is not in `links`: PCIe 3
    link_name: str = "pcie3"  # of that speed
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)  # by (source, target)
    # Bytes a second that each of these cards sends in an all-reduce, where that was timed.
    collectives: Mapping[frozenset[int], float] = field(default_factory=dict)
    no_peer_access: bool = False  # NCCL failed its self-test with it
    no_collectives: str | None = None  # why NCCL cannot be used, as a clause
    system: System = "linux"
    has_triton: bool = True
    memory_bytes: int | None = None  # of host memory, that workers may take; None if unknown
    commit_room_bytes: int | None = None  # what Windows will still back with RAM or its page file
    fault: str | None = None  # why torch cannot use this machine's real GPUs, with the remedy
    left_out: tuple[int, ...] = ()  # by `selected`; a cap may still name them
    simulated: bool = False  # virtual cards without values, on a clock that has these speeds
    # A real step's time over its estimate, by family, strategy and the cards of a group.
    corrections: Mapping[Trial, float] = field(default_factory=dict)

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

    def exchange_speed(self, cards: Iterable[int], transport: str | None) -> float:
        if transport == "threads":
            return min(self.card(index).pinned_bytes_per_second for index in cards)
        return _PIPE_BYTES_PER_SECOND if transport == "pipes" else self.collective_speed(cards)

    def card(self, index: int) -> Card:
        return next(card for card in self.cards if card.index == index)

    def correction(self, trial: Trial) -> float:
        """What has not run is taken to be as far off as the rest, or it would look better."""
        known = [ratio for other, ratio in self.corrections.items() if other[0] == trial[0]]
        return self.corrections.get(trial) or statistics.fmean(known or [1])

    def allows_peer_access(self, cards: Iterable[int], via_host: bool) -> bool:
        links = (self.links.get(pair) for pair in itertools.permutations(cards, 2))
        return not (via_host or self.no_peer_access) and all(link.sound for link in links if link)

    def device(self, index: int) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{index}"

    def selected(self, hardware: Hardware) -> "Host":
        known = [card.index for card in self.cards]
        chosen = known if hardware.gpus is None else hardware.gpus
        _check_named_cards(hardware, chosen, known, sorted([*known, *self.left_out]))
        cards = tuple(card for card in self.cards if card.index in chosen)
        if unusable := next((card for card in cards if card.unusable), None):
            raise BadInput(
                f"{unusable.unusable} Or leave GPU {unusable.index} out of {setting_text('gpus')}."
            )
        others = (index for index in known if index not in chosen)
        return replace(self, cards=cards, left_out=(*self.left_out, *others))

    def reserve_bytes(self, hardware: Hardware) -> int:
        if hardware.reserve is not None:
            return hardware.reserve
        return DEFAULT_RESERVE_BYTES if self.backend == "cuda" else 0

    def budget_bytes(self, card: Card, hardware: Hardware) -> int:
        """A cap bounds all that the app takes on a card, so the reserve comes out of it."""
        free = card.total_bytes - card.used_bytes
        free = min(free, card.driver_bytes or free)
        return max(0, min(free, hardware.cap.get(card.index, free)) - self.reserve_bytes(hardware))


def _check_named_cards(
    hardware: Hardware, chosen: Sequence[int], known: Sequence[int], present: Sequence[int]
) -> None:
    """``present`` also has the cards that an earlier selection left out."""
    gpus, caps, pins = map(setting_text, ("gpus", "cap", "pin"))
    for index in chosen:
        if index not in known:
            raise BadInput(f"There is no GPU {index}. In {gpus}, choose {_either(known)}.")
    for index in hardware.cap:
        if index not in present:
            raise BadInput(f"There is no GPU {index}. In {caps}, cap only {_either(present)}.")
    for name, index in hardware.pin.items():
        if index in chosen:
            continue
        start = f"{COMPONENT_LABELS[name]} is pinned to GPU {index}"
        remedy = f"In {pins}, move it to {_either(chosen)}"
        if index not in present:
            raise BadInput(f"{start}, and there is no such GPU. {remedy}.")
        raise BadInput(f"{start}, which is not chosen. {remedy}, or add GPU {index} to {gpus}.")


def _either(indices: Sequence[int]) -> str:
    *others, last = map(str, indices)
    return f"GPU {', '.join(others)} or {last}" if others else f"GPU {last}"


def assumed(sizes_bytes: Sequence[int], backend: Backend = "cuda") -> Host:
    name = {"cuda": "Assumed GPU", "vgpu": "Virtual GPU", "cpu": "CPU core"}[backend]
    flops = Card.flops if backend == "cuda" else 5e10
    cards = (Card(index, name, size, flops=flops) for index, size in enumerate(sizes_bytes))
    # Without GPUs, ranks exchange through gloo.
    link = Host.link_bytes_per_second if backend == "cuda" else 2e9
    return Host(tuple(cards), backend, link)
