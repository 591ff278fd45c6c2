"""A full or read-only folder holds the queue, until it is mended or the job has ended."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from shardstudio.engine.queue.job import Job
from shardstudio.errors import CannotWrite
from shardstudio.events import Progress

_LEAST_SECONDS = 1.0  # between two tries
_MOST_SHARE = 0.1  # of the time, spent on those tries
_Value = TypeVar("_Value")
_log = logging.getLogger(__name__)


class DiskHold:
    def __init__(self, changed: threading.Condition, waits: bool) -> None:
        """``changed`` is the engine's lock. Unless it ``waits``, the disk's error is raised."""
        self._changed, self._waits = changed, waits
        self._blocked: dict[object, Progress] = {}  # each write that the disk refuses, with why

    @property
    def reason(self) -> Progress | None:
        """Why no picture starts, while one cannot be saved."""
        return next(iter(self._blocked.values()), None)

    def written(self, job: Job, write: Callable[[], _Value]) -> _Value | None:
        """None if the job has ended first."""
        try:
            while True:
                began = time.monotonic()
                try:
                    return write()
                except CannotWrite as error:
                    if not self._waits:
                        raise
                    held = Progress(f"The queue is held, and will go on by itself. {error}")
                seconds = max(_LEAST_SECONDS, (time.monotonic() - began) / _MOST_SHARE)
                with self._changed:
                    if not self.reason:
                        _log.warning(held.stage)
                    self._blocked[write] = held
                    job.emit(held)
                    if self._changed.wait_for(lambda: job.outcome, seconds):
                        return None
        finally:
            with self._changed:
                self._blocked.pop(write, None)
                self._changed.notify_all()
