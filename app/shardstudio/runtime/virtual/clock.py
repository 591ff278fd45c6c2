"""Simulated time. Nothing sleeps: each thread has a clock, which waiting moves forward.

So a figure does not depend on how fast or how busy this machine is.
"""

import bisect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

LAUNCH_SECONDS = 8e-6  # of the host, to queue one kernel or copy


class _Clock(threading.local):
    now = 0.0


clock = _Clock()
last_task = SimpleNamespace(ended=0.0)


def wait_until(moment: float) -> None:
    clock.now = max(clock.now, moment)


class Engine:
    """A card's arithmetic, or one direction of its link. It does one thing at a time."""

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []

    def book(self, ready: float, seconds: float) -> float:
        """Takes the first gap that is long enough, and returns when the work ends."""
        index = bisect.bisect_right(self._ends, ready)
        while index < len(self._starts) and self._starts[index] < ready + seconds:
            ready = max(ready, self._ends[index])
            index += 1
        if index and self._ends[index - 1] == ready:
            self._ends[index - 1] += seconds
        else:
            self._starts.insert(index, ready)
            self._ends.insert(index, ready + seconds)
        return ready + seconds


class TimedLock:
    """Its next holder goes on from the time at which the last one let go."""

    def __init__(self) -> None:
        self._lock, self._released = threading.Lock(), 0.0

    def acquire(self, timeout: float = -1) -> bool:
        if is_taken := self._lock.acquire(timeout=timeout):
            wait_until(self._released)
        return is_taken

    def release(self) -> None:
        self._released = clock.now
        self._lock.release()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


class TimedQueue(queue.SimpleQueue[Any]):
    """An item cannot be taken before the time at which it was put."""

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put((clock.now, item))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        moment, item = super().get(block, timeout)
        wait_until(moment)
        return item


class TimedThread(Executor):
    """Stands for one helper thread, which has a clock of its own.

    A job runs when its result is asked for, so that bookings do not depend on real scheduling.
    """

    def __init__(self) -> None:
        self._now = 0.0

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        submitted = clock.now

        def job() -> Any:
            caller, clock.now = clock.now, max(self._now, submitted)
            try:
                return function(*args, **kwargs)
            finally:
                self._now = clock.now
                wait_until(caller)

        return _Deferred(job)


class _Deferred(Future[Any]):
    def __init__(self, job: Callable[[], Any]) -> None:
        super().__init__()
        self._job = job

    def result(self, timeout: float | None = None) -> Any:
        self.exception()
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            try:
                self.set_result(self._job())
            except Exception as error:
                self.set_exception(error)
        return super().exception()
