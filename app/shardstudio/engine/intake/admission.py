"""Who may add a job: the limits on the queue, on each visitor, and on new visitors together."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence

from shardstudio.engine.queue.job import Job
from shardstudio.engine.wording import counted
from shardstudio.errors import BadInput
from shardstudio.settings import Limits
from shardstudio.store import OWNER


class Admission:
    def __init__(
        self,
        limits: Limits,
        lock: threading.Condition,
        jobs: Sequence[Job],
        is_new: Callable[[str], bool],
    ) -> None:
        self._limits, self._lock, self._jobs, self._is_new = limits, lock, jobs, is_new
        self._arriving: list[str] = []  # the visitors of jobs that are still being checked

    @contextlib.contextmanager
    def place(self, visitor: str) -> Iterator[Callable[[], None]]:
        """Keeps a place while a job is checked. It yields what to call as the job joins."""
        held = [visitor]

        def leave() -> None:
            with self._lock:
                if held:
                    self._arriving.remove(held.pop())

        with self._lock:
            self._check(visitor)
            self._arriving.append(visitor)
        try:
            yield leave
        finally:
            leave()

    def _check(self, visitor: str) -> None:
        limits = self._limits
        visitors = [job.visitor for job in self._jobs] + self._arriving
        if len(visitors) >= limits.max_queue:
            raise BadInput(
                f"The queue is full, at {counted(limits.max_queue, 'job')}. Try again shortly."
            )
        if visitor != OWNER and visitors.count(visitor) >= limits.max_visitor_queue:
            raise BadInput(
                f"You have {counted(limits.max_visitor_queue, 'job')} waiting, which is the limit. "
                "Let one finish, or cancel one."
            )
        share = math.ceil(limits.max_queue / 2)
        if self._is_new(visitor) and sum(map(self._is_new, visitors)) >= share:
            raise BadInput(
                f"New visitors have {counted(share, 'job')} waiting, which is their half of the "
                "queue. Try again shortly; you stop being new with your first picture."
            )
