"""What a job tells its caller, from the queue to its end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image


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


Ending = Done | Failed | Cancelled
Event = Queued | Progress | Notice | Saved | Ending
