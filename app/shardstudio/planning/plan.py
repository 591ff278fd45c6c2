"""A Plan: plain data that says where each weight goes and what that will take."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from shardstudio.planning.cost.graph import Mode, Piece

# How a group's ranks exchange tensors: as processes with NCCL, as threads of one process through
# pinned host memory, or as processes through pipes.
Transport = Literal["nccl", "threads", "pipes"]


class MemorySaving(IntEnum):
    """What a plan gives up in order to fit. Each level allows those before it.

    Tiles come last, since they alone change the picture.
    """

    RESIDENT = 0
    TEXT_STREAMED = 1
    MODULATION_ONCE = 2
    BLOCKS_STREAMED = 3
    TILED = 4


@dataclass(frozen=True)
class Arrangement:
    """The placement of one process. Pieces go by name."""

    cards: Mapping[str, int]
    home: int
    streamed: frozenset[str] = frozenset()  # kept in host memory, and copied for each call
    share: float = 1.0  # of the tokens, where those are split


Group = tuple[Arrangement, ...]  # one for each rank


def cards_of(group: Group) -> frozenset[int]:
    return frozenset(card for rank in group for card in rank.cards.values())


@dataclass(frozen=True)
class GpuForecast:
    index: int
    budget_bytes: int
    component_bytes: Mapping[str, int]
    working_bytes: int  # for one picture
    waiting_bytes: int  # more for each further picture in flight
    peak_bytes: int  # for the pictures that the request can have in flight
    flops: float  # per step
    workspace_bytes: int = 0  # beside the tensors: cuDNN's and cuBLAS's, and the allocator's pools

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.workspace_bytes

    @property
    def weights_bytes(self) -> int:
        return sum(self.component_bytes.values())


@dataclass(frozen=True)
class HostForecast:
    private_bytes: int  # without which a worker is killed
    cache_bytes: int  # streamed weights; without room in the file cache they come from the disk
    available_bytes: int | None
    step_cache_bytes: int = 0  # the part of the cache that every step reads
    pinned_bytes: int = 0  # among the private ones
    # Windows sets aside room in RAM or the page file for the private bytes, and for the GPUs' too.
    commit_bytes: int = 0
    commit_room_bytes: int | None = None

    @property
    def total_bytes(self) -> int:
        return self.private_bytes + self.cache_bytes

    @property
    def fits_in_ram(self) -> bool:
        return self.available_bytes is None or self.private_bytes <= self.available_bytes

    @property
    def fits(self) -> bool:
        room_bytes = self.commit_room_bytes
        return self.fits_in_ram and (room_bytes is None or self.commit_bytes <= room_bytes)


@dataclass(frozen=True)
class Crossing:
    """A cut in a step, named by the first piece after it."""

    piece: str
    source: int
    target: int
    size_bytes: int  # that reach the target card in each step


@dataclass(frozen=True)
class Plan:
    strategy: str
    groups: tuple[Group, ...]
    pieces: tuple[Piece, ...]
    dtypes: Mapping[str, str]
    divided: frozenset[str]  # components split by the tensor strategy
    mode: Mode
    saving: MemorySaving
    tile_vae: bool
    most_in_flight: int  # pictures that a group may have in flight
    gpus: tuple[GpuForecast, ...]
    host: HostForecast
    crossings: tuple[Crossing, ...]
    traffic_bytes: int  # between cards, per step of one picture
    step_seconds: float  # estimated, for a step that runs in full
    picture_seconds: float  # estimated, for one picture alone
    batch_seconds: float  # estimated, for each picture of the batch, or of a long one
    # What a real step is held against. None if Python sets the pace, as with the demo models.
    uncorrected_step_seconds: float | None = None
    transport: Transport | None = None  # None without ranks
    encodes_ahead: bool = False  # one picture in flight draws, while the next one's prompt is read
    notes: tuple[str, ...] = ()
    reason: str = ""

    @property
    def fits(self) -> bool:
        return self.host.fits and all(gpu.needed_bytes <= gpu.budget_bytes for gpu in self.gpus)

    def seconds(self, prefer: str) -> float:
        """The time that `auto` aims to cut."""
        return self.picture_seconds if prefer == "latency" else self.batch_seconds

    @property
    def in_threads(self) -> bool:
        return self.transport == "threads"

    @property
    def collective_groups(self) -> list[frozenset[int]]:
        """The cards of each group that uses NCCL."""
        return [cards_of(group) for group in self.groups if self.transport == "nccl"]

    @property
    def cards_per_picture(self) -> int:
        return len(cards_of(self.groups[0]))


def dealt(count: int, shares: Sequence[float]) -> list[int]:
    """Tokens or rows by rank: one each, and a share of the rest. There must be enough for that."""
    rest, total = count - len(shares), sum(shares)
    ends = [round(rest * so_far / total) for so_far in itertools.accumulate(shares, initial=0)]
    return [1 + end - start for start, end in itertools.pairwise(ends)]


def own_part(counts: Sequence[int], rank: int) -> slice:
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])
