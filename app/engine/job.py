"""A job: its pictures, its state, and the events that its caller reads."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from app.engine.resolve import Resolved
from app.events import Ending, Event, Notice, Progress
from app.prepared import Prepared
from app.requests import Lora
from app.settings import Hardware

if TYPE_CHECKING:
    from app.engine.deployment import Deployment
    from app.planning import Plan

OWNER = "owner"


class Job:
    """Callers use ``events`` and ``poll``. The rest is the engine's, under the engine's lock."""

    def __init__(
        self,
        resolved: Resolved,
        hardware: Hardware,
        visitor: str,
        folder: Path,
        previews: bool,
        lora_copies: Mapping[str, Path],
    ) -> None:
        self.lora_copies = lora_copies  # by source
        self.resolved, self.hardware, self.visitor = resolved, hardware, visitor
        self.folder, self.previews = folder, previews
        self.pending = deque(range(resolved.request.pictures))
        self.running = 0
        self.outcome: Ending | None = None  # decided, though pictures may still be stopping
        self.ended = False
        self.placed: tuple[Deployment, Plan] | None = None
        self.attempt: Plan | None = None  # the latest plan, loaded or not
        self.retried = False  # after running out of memory
        self.started: float | None = None
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self.busy_seconds: dict[int, float] = defaultdict(float)
        self._finisher: Callable[[Image.Image], Image.Image] | None = None
        self._finishing = threading.Lock()
        self._events: list[Event] = []
        self._notices: set[Notice] = set()
        self._arrived = threading.Condition()

    @property
    def models(self) -> tuple[object, Hardware]:
        """Jobs that differ in this need different things loaded."""
        return self.resolved.selection, self.hardware

    def picture(self, index: int) -> tuple[str, int]:
        """Its prompt and seed. Every prompt gets the same seeds, which makes them comparable."""
        request = self.resolved.request
        prompt, offset = divmod(index, request.count)
        return request.prompts[prompt], (request.seed or 0) + offset

    def loras(self, index: int) -> tuple[Lora, ...]:
        """A picture's: the request's own, and those that its prompt named."""
        return self.resolved.loras.by_prompt[index // self.resolved.request.count]

    def inputs(self, index: int) -> Prepared:
        copies = (replace(o, source=str(self.lora_copies[o.source])) for o in self.loras(index))
        return replace(self.resolved.inputs, loras=tuple(copies))

    def finish(self, drawn: Image.Image) -> Image.Image:
        resolved = self.resolved
        with self._finishing:
            if self._finisher is None:
                self._finisher = resolved.pipeline.finisher(resolved.request, resolved.stack)
        return self._finisher(drawn)

    def emit(self, event: Event) -> None:
        with self._arrived:
            if self.ended or (isinstance(event, Notice) and event in self._notices):
                return
            if isinstance(event, Notice):
                self._notices.add(event)
            # A reader that lags, or has left, needs only the latest progress.
            if (
                isinstance(event, Progress)
                and self._events
                and isinstance(stale := self._events[-1], Progress)
            ):
                event = replace(event, preview=event.preview or stale.preview)
                self._events.pop()
            self._events.append(event)
            if isinstance(event, Ending):
                self.ended, self._finisher = True, None
            self._arrived.notify_all()

    def poll(self, timeout: float) -> list[Event]:
        """The events since the last call, waiting up to ``timeout`` seconds for one."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._events, timeout)
            events, self._events = self._events, []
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
