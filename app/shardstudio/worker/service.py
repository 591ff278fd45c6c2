"""What the job loop asks of the thing that a worker does."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardstudio.events import Progress
from shardstudio.protocol import Report, Share, Update

_PROGRESS_SECONDS = 0.2


class StopRequested(Exception):
    """Unwinds a task that was cancelled."""


class CollectivesFailed(Exception):
    """The ranks of a group cannot exchange data correctly."""


@dataclass(frozen=True)
class Channel:
    """One task's line to the engine."""

    send: Callable[[Update], None]
    stop: threading.Event

    def meter(self, stage: str) -> Callable[[int, int], None]:
        """A function of (done, total) that reports progress, a few times a second at most."""
        last = 0.0

        def report(done: int, total: int) -> None:
            nonlocal last
            if done == total or time.monotonic() - last > _PROGRESS_SECONDS:
                last = time.monotonic()
                self.send(Progress(stage, done, total))

        return report


class Service:
    most_at_once = 1

    def start(self, channel: Channel) -> object:
        raise NotImplementedError

    def run(self, task: Any, channel: Channel) -> object:
        raise NotImplementedError(f"{type(self).__name__} takes no tasks")

    def share(self, share: Share) -> None:
        raise NotImplementedError(f"{type(self).__name__} shares no cards")

    def after_task(self) -> None:
        """Called once a task's tensors are freed, however it ended."""

    def report(self) -> Report | None:
        """Called from another thread, at any time."""
        return None
