"""Who may add a job: the limits on the queue, on visitors, and on the disk for their results."""

import contextlib
import math
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from shardstudio.engine.queue.job import Job
from shardstudio.engine.wording import counted
from shardstudio.errors import OverQuota, QueueFull
from shardstudio.settings import Limits
from shardstudio.store import OWNER, indexing
from shardstudio.units import GIB, memory_text

_BYTES_A_PIXEL = 2  # estimated, for the PNG of a photo
_LEAST_BYTES = 4096  # a file takes a whole block of the disk
_SPARED_BYTES, _SPARED_SHARE = GIB, 0.05  # the smaller of these is left for the owner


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
            self.check(visitor)
            self._arriving.append(visitor)
        try:
            yield leave
        finally:
            leave()

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arriving)

    def check(self, visitor: str) -> None:
        """Raises QueueFull. Call it under the lock."""
        limits = self._limits
        visitors = [job.visitor for job in self._jobs] + self._arriving
        if len(visitors) >= limits.max_queue:
            raise QueueFull(
                f"The queue is full, at {counted(limits.max_queue, 'job')}. Try again shortly."
            )
        if visitor != OWNER and visitors.count(visitor) >= limits.max_visitor_queue:
            raise QueueFull(
                f"You have {counted(limits.max_visitor_queue, 'job')} waiting, which is the limit. "
                "Let one finish, or cancel one."
            )
        share = math.ceil(limits.max_queue / 2)
        if self._is_new(visitor) and sum(map(self._is_new, visitors)) >= share:
            raise QueueFull(
                f"New visitors have {counted(share, 'job')} waiting, which is their half of the "
                "queue. Try again shortly; you stop being new with your first picture."
            )


class ResultQuota:
    """It refuses new jobs, and deletes nothing."""

    def __init__(self, limits: Limits, root: Path) -> None:
        """``root`` has a folder for each visitor."""
        self._limits, self._root = limits, root
        self._sizes: dict[str, tuple[int, int]] = {}  # by visitor: a folder's version, its bytes
        self._lock = threading.Lock()

    def stored_bytes(self) -> Counter[str]:
        """By visitor. Only folders that have changed are read."""
        with self._lock:
            known, self._sizes = self._sizes, {}
            with contextlib.suppress(OSError), os.scandir(self._root) as folders:
                for folder in folders:
                    with contextlib.suppress(OSError):
                        self._sizes[folder.name] = _measured(Path(folder), known.get(folder.name))
            return Counter({visitor: size for visitor, (_, size) in self._sizes.items()})

    def check(self, job: Job, open_jobs: Iterable[Job], stored: Counter[str]) -> None:
        """Raises OverQuota. Pictures that are still to be made count too."""
        coming = Counter[str]()
        for other in (job, *open_jobs):
            if other.visitor != OWNER:
                coming[other.visitor] += _bytes_to_come(other)
        taken, limits = stored + coming, self._limits
        if taken[job.visitor] > limits.max_visitor_results:
            raise OverQuota(
                "With this job, your pictures would pass their limit of "
                f"{memory_text(limits.max_visitor_results)}. Delete some in History, ask for "
                "fewer, or ask the owner for a higher --max-visitor-results."
            )
        # A new cookie makes a new visitor, so only a limit on all of them bounds the disk.
        if taken.total() > limits.max_shared_results:
            raise OverQuota(
                "With this job, all visitors' pictures together would pass their limit of "
                f"{memory_text(limits.max_shared_results)}. Delete some of yours in History, or "
                "ask the owner to make room or for a higher --max-shared-results."
            )
        if not self._has_room(coming.total()):
            raise OverQuota(
                "The server's disk is nearly full, so it takes no job from visitors. Delete some "
                "of your pictures in History, or ask the owner to make room."
            )

    def _has_room(self, size_bytes: int) -> bool:
        try:
            disk = shutil.disk_usage(self._root.parent)
        except OSError:  # it is made with the first picture
            return True
        return disk.free - size_bytes >= min(_SPARED_BYTES, _SPARED_SHARE * disk.total)


def _measured(folder: Path, known: tuple[int, int] | None) -> tuple[int, int]:
    version = folder.stat().st_mtime_ns
    if known and known[0] == version:
        return known
    sizes = (size for size, _ in indexing.versions(folder).values())
    return version, sum(max(size, _LEAST_BYTES) for size in sizes)


def _bytes_to_come(job: Job) -> int:
    pixels = job.known_needs.result_pixels if job.known_needs else 0
    return job.pictures_left * max(_LEAST_BYTES, _BYTES_A_PIXEL * pixels)
