"""What a job tells its caller, from the queue to its end, and what a loaded pipeline reports."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

_PROGRESS_SECONDS = 0.2
TILES = "Tiles"  # the stage whose figures count them


@dataclass(frozen=True)
class Queued:
    position: int  # 1 is next
    wait_seconds: float | None  # None until a picture has been timed


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int = 0
    total: int = 0
    picture: int | None = None
    preview: Image.Image | None = None


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Saved:
    picture: int
    path: Path
    seed: int | None  # None for the grid of a sweep


@dataclass(frozen=True)
class Done:
    seconds: float = 0.0  # from the first picture's start, so without waiting and loading
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    busy_seconds: Mapping[int, float] = field(default_factory=dict)  # by GPU


@dataclass(frozen=True)
class Failed:
    message: str
    bad_input: bool = False


@dataclass(frozen=True)
class Cancelled:
    pass


@dataclass(frozen=True)
class Drawn:
    image: Image.Image | None  # only the first rank decodes
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    busy_seconds: Mapping[int, float] = field(default_factory=dict)
    denoising_span: tuple[float, float] = (0.0, 0.0)  # on the monotonic clock
    step_seconds: tuple[float, ...] = ()
    whole_span: tuple[float, float] = (0.0, 0.0)  # with the prompt and the VAE


@dataclass(frozen=True)
class Cell:
    """A piece of a model, as its tensors lie now."""

    component: str
    name: str
    size_bytes: int
    card: int | None  # None until it is loaded
    streamed: bool = False


@dataclass(frozen=True)
class Memory:
    """One process's allocator on one card. What is reserved and not allocated is its cache."""

    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    reserved_peak_bytes: int
    retries: int  # the times that it had to give up its cache to go on


Tell = Callable[[Progress | Notice], None]
Ending = Done | Failed | Cancelled
Event = Queued | Progress | Notice | Saved | Ending


def meter(tell: Tell, stage: str) -> Callable[[int, int], None]:
    """A function of (done, total) that reports progress, a few times a second at most."""
    last = 0.0

    def report(done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last > _PROGRESS_SECONDS:
            last = time.monotonic()
            tell(Progress(stage, done, total))

    return report
