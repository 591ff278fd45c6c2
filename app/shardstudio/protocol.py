"""The plain data that the engine and its workers exchange."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from PIL import Image

from shardstudio.checkpoints import Part, Stack
from shardstudio.events import Cell, Memory, Notice, Progress
from shardstudio.machine.builds import Build
from shardstudio.planning import Host, Plan
from shardstudio.planning.cost.profile import Design, Subject
from shardstudio.requests.prepared import Prepared
from shardstudio.settings import Hardware

if TYPE_CHECKING:  # a worker that draws has no use for OpenCV
    from shardstudio.imaging.tiles import TileFolder

SETUP = 0  # the task id of a worker's start-up
LINKING = "Testing the links"  # the stage in which a group's ranks try their collectives
KEPT_PICTURES = 4  # the latest that were clicked on, for which another click is quick
BaselineName = Literal["one-device", "device-map", "cpu-offload"]


@dataclass(frozen=True)
class Probe:
    """Find the GPUs, answer with a Found, and exit."""


@dataclass(frozen=True)
class Found:
    host: Host
    build: Build


@dataclass(frozen=True)
class Measure:
    """Time this host's cards and links, touch no others, answer with a Host, and exit."""

    host: Host
    via_host: bool = False  # make no direct copy between cards


@dataclass(frozen=True)
class TimeCollectives:
    """As one rank on these cards: test and time an all-reduce, answer with its speed, and exit."""

    host: Host
    cards: tuple[int, ...]
    rank: int
    store: Path
    peer_access: bool


@dataclass(frozen=True)
class Fetch:
    """Download these parts' files, and exit."""

    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Outline:
    """Build these networks without weights, answer with their layouts, and exit."""

    designs: tuple[Design, ...]


@dataclass(frozen=True)
class Trace:
    """Run these networks on shapes alone, answer with their profiles, and exit."""

    subjects: tuple[Subject, ...]


@dataclass(frozen=True)
class Depth:
    """Serve depth maps on the CPU. A task is a picture."""

    model: str


@dataclass(frozen=True)
class Poses:
    """Serve people's joints on the CPU. A task is a picture."""

    person_model: str
    pose_model: str


@dataclass(frozen=True)
class Enlarge:
    """Enlarge a photo with a model on one card, cut it into tiles, and exit."""

    model: Path
    photo: Path
    folder: "TileFolder"
    host: Host
    card: int
    limit_bytes: int


@dataclass(frozen=True)
class Select:
    """Serve Segment Anything on the CPU. A task is a Click, and its answer a list of outlines."""

    model: str


@dataclass(frozen=True)
class Pictures:
    """Serve heavy picture work. A task is a function, and its answer a result and an error."""


@dataclass(frozen=True)
class Baseline:
    """Load a stock pipeline, without routing, to compare with. A task is a Draw."""

    name: BaselineName
    stack: Stack
    host: Host
    dtypes: Mapping[str, str]


@dataclass(frozen=True)
class Load:
    """Load one rank of a plan, or a group of threads. A task is a Draw."""

    stack: Stack
    host: Host
    hardware: Hardware
    plan: Plan
    group: int = 0
    rank: int = 0
    store: Path | None = None  # where ranks that use NCCL find each other
    pipes: Mapping[int, Connection] = field(default_factory=dict)  # or else, to each other rank

    @property
    def ranks(self) -> list[int]:
        """Those that this process runs."""
        return [*range(len(self.plan.groups[self.group]))] if self.plan.in_threads else [self.rank]

    @property
    def shares(self) -> list[float]:
        return [rank.share for rank in self.plan.groups[self.group]]

    @property
    def cards(self) -> list[int]:
        group = self.plan.groups[self.group]
        return sorted({card for rank in self.ranks for card in group[rank].cards.values()})


_Once = Probe | Measure | TimeCollectives | Fetch | Outline | Trace | Enlarge
Setup = _Once | Depth | Poses | Select | Pictures | Baseline | Load


@dataclass(frozen=True)
class Draw:
    """One picture."""

    inputs: Prepared
    prompt: str
    seed: int
    tile_vae: bool = False
    previews: bool = False


@dataclass(frozen=True)
class Click:
    picture: Image.Image  # a reduced copy of the photo
    point: tuple[float, float]  # in the photo's own pixels
    full_size: tuple[int, int]


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Share:
    """A loaded plan's share of the cards. It has no answer."""

    limit_bytes: Mapping[int, int]  # for the allocator, by card
    alone: bool  # beside another pipeline, it gives its cache back whenever it falls idle


@dataclass(frozen=True)
class Result:
    value: object = None


@dataclass(frozen=True)
class Stopped:
    pass


@dataclass(frozen=True)
class Failure:
    message: str
    # "input" and "error" leave a lone process fit for more work; "fault" does not.
    kind: Literal["input", "error", "fault", "memory", "collectives", "kernels"] = "fault"
    cards: tuple[int, ...] = ()  # that may be the one out of memory
    is_loss: bool = False  # its process was killed, crashed or hung
    kernels: Mapping[int, Mapping[str, str]] | None = None  # why each failed, by card and name


@dataclass(frozen=True)
class Report:
    """Sent unasked, so that the panel never waits for a worker."""

    memory: Mapping[int, Memory]  # by card
    cells: tuple[tuple[Cell, ...], ...] = ()  # for each of the process's ranks


Update = Progress | Notice
Outcome = Result | Stopped | Failure
