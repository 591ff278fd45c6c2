"""A job that has not ended: its pictures, its state, and the events that its caller reads."""

import functools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardstudio.checkpoints import Selection, Stack
from shardstudio.checkpoints.loras.sizes import LoraSizes, largest_of
from shardstudio.engine.queue.naming import Names
from shardstudio.events import Ending, Event, Failed, Notice, Progress
from shardstudio.imaging.tiles import TileFolder
from shardstudio.pipelines import Pipeline
from shardstudio.planning import Plan, Workload
from shardstudio.requests.output import Output
from shardstudio.settings import Hardware
from shardstudio.store.jobs import Spec

if TYPE_CHECKING:
    from shardstudio.engine.fleet.deployment import Deployment

_MOST_NOTICES = 50
_MOST_OF = (
    "controls",
    "guided",
    "previews",
    "encodes",
    "passes",
    "control_passes",
    "prompt_parts",
    "prompt_tokens",
)


@dataclass(frozen=True)
class Needs:
    """What all of a job's pictures need loaded. It is worked out without reading any picture."""

    selection: Selection
    pipeline: Pipeline[Any, Any]
    work: Workload  # enough for any of them
    lora_sizes: LoraSizes
    stack: Stack
    map_kinds: frozenset[str]  # of the small models for its control maps
    notices: tuple[str, ...] = ()
    result_pixels: int = 0  # of its largest picture; known for a visitor's job


class Placed(NamedTuple):
    deployment: "Deployment"
    plan: Plan
    work: Workload


@dataclass
class TiledPicture:
    """One that has been enlarged. It stays among the pending until its last tile has started."""

    folder: TileFolder
    waiting: deque[int]
    tiles: int  # to redraw in all
    drawn: int = 0


class Job:
    """Callers use ``events`` and ``poll``. The rest is the engine's, under the engine's lock."""

    def __init__(
        self, job_id: str, visitor: str, spec: Spec, hardware: Hardware, folder: Path
    ) -> None:
        """It can start once the engine has given it its ``known_needs``."""
        self.id, self.visitor, self.spec, self.batch = job_id, visitor, spec, spec.batch
        self.hardware, self.folder = hardware, folder
        self.is_for_history = True  # or else its files are written as its batch's output says
        self.known_needs: Needs | None = None
        self.rank = 0
        self.made: set[int] = set()
        self.skipped = frozenset[int]()
        self.pending = deque(range(self.batch.pictures))
        self.running = 0  # pictures or tiles
        self.tiled: dict[int, TiledPicture] = {}  # by picture, until it is saved
        self.failures: dict[int, Failed] = {}  # by picture
        self.failures_in_a_row = 0
        self.losses: Counter[object] = Counter()  # by picture or tile: workers that died with it
        self.outcome: Ending | None = None  # decided, though pictures may still be stopping
        self.ended = False
        self.placed: Placed | None = None
        self.attempt: Plan | None = None  # the latest plan, loaded or not
        self.retried = False  # after running out of memory
        self.has_tried_grids = False
        self.started: float | None = None
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self.busy_seconds: dict[int, float] = defaultdict(float)
        self.progress = Progress("Preparing")
        self.notices: list[str] = []
        self._events: list[Event] = []
        self._unread: Progress | None = None
        self._arrived = threading.Condition()

    @property
    def needs(self) -> Needs:
        assert self.known_needs is not None
        return self.known_needs

    @functools.cached_property
    def names(self) -> Names:
        output = Output() if self.is_for_history else self.batch.output
        command = self.known_needs and self.known_needs.pipeline.command
        when = time.time() if output.name else None
        return Names(self.batch, command or self.batch.request.kind, output, when)

    @property
    def models(self) -> tuple[object, Hardware]:
        """Jobs that differ in this need different things loaded."""
        return self.known_needs and self.known_needs.selection, self.hardware

    @property
    def pictures_left(self) -> int:
        if self.tiled:
            return len({*self.pending, *self.tiled})
        return len(self.pending) + self.running

    def revise(self, spec: Spec) -> None:
        self.spec, self.batch = spec, spec.batch

    def skip(self, made: Iterable[int]) -> None:
        """The pictures and grids that it made in an earlier run."""
        self.skipped = frozenset(made)
        self.made = set(self.skipped)
        self.pending = deque(number for number in self.pending if number not in self.made)

    def emit(self, event: Event) -> None:
        with self._arrived:
            if self.ended or (isinstance(event, Notice) and not self._is_new_notice(event.text)):
                return
            if isinstance(event, Progress):
                # A reader that lags, or has left, needs only the latest progress.
                if stale := self._unread:
                    event = replace(event, preview=event.preview or stale.preview)
                    self._events.remove(stale)
                self._unread = event
                self.progress = replace(event, preview=event.preview or self.progress.preview)
            self._events.append(event)
            self.ended = isinstance(event, Ending)
            self._arrived.notify_all()

    def drop_preview(self) -> None:
        """A hundred waiting jobs must not each hold a picture."""
        with self._arrived:
            self.progress = replace(self.progress, preview=None)

    def poll(self, timeout: float) -> list[Event]:
        """The events since the last call, waiting up to ``timeout`` seconds for one."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._events, timeout)
            events, self._events, self._unread = self._events, [], None
        return events

    def events(self) -> Iterator[Event]:
        """All events. The last one, and only that, is Done, Failed or Cancelled."""
        while True:
            for event in self.poll(1.0):
                yield event
                if isinstance(event, Ending):
                    return

    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.started if self.started else 0.0

    def _is_new_notice(self, text: str) -> bool:
        """A new one is also kept."""
        if text in self.notices:
            return False
        if len(self.notices) < _MOST_NOTICES:
            self.notices.append(text)
        return True


def covering(works: Sequence[Workload]) -> Workload:
    """One whose load serves them all: it has the memory of any, and the steps of the first."""
    first = works[0]
    largest = max(works, key=lambda work: work.width * work.height)
    references = (work.references for work in works)
    has_same_loras = all(work.loras == first.loras for work in works)
    return replace(
        first,
        width=largest.width,
        height=largest.height,
        references=max(references, key=lambda sizes: sum(map(math.prod, sizes))),
        loras=first.loras if has_same_loras else largest_of(work.loras for work in works),
        **{name: max(getattr(work, name) for work in works) for name in _MOST_OF},
    )


def effort(work: Workload) -> int:
    """The time of a picture, or of one of its tiles, is about in proportion to it."""
    return work.steps * work.width * work.height
