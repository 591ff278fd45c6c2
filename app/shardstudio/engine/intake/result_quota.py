"""How much of the disk visitors' results may take. It refuses new jobs, and deletes nothing."""

import contextlib
import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from shardstudio.engine.queue.job import Job
from shardstudio.errors import BadInput
from shardstudio.settings import Limits
from shardstudio.store import OWNER, indexing
from shardstudio.units import GIB, memory_text

_BYTES_A_PIXEL = 2  # estimated, for the PNG of a photo
_LEAST_BYTES = 4096  # a file takes a whole block of the disk
_SPARED_BYTES, _SPARED_SHARE = GIB, 0.05  # the smaller of these is left for the owner


class ResultQuota:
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
        """Raises BadInput. Pictures that are still to be made count too."""
        coming = Counter[str]()
        for other in (job, *open_jobs):
            if other.visitor != OWNER:
                coming[other.visitor] += _bytes_to_come(other)
        taken, limits = stored + coming, self._limits
        if taken[job.visitor] > limits.max_visitor_results:
            raise BadInput(
                "With this job, your pictures would pass their limit of "
                f"{memory_text(limits.max_visitor_results)}. Delete some in History, ask for "
                "fewer, or ask the owner for a higher --max-visitor-results."
            )
        # A new cookie makes a new visitor, so only a limit on all of them bounds the disk.
        if taken.total() > limits.max_shared_results:
            raise BadInput(
                "With this job, all visitors' pictures together would pass their limit of "
                f"{memory_text(limits.max_shared_results)}. Delete some of yours in History, or "
                "ask the owner to make room or for a higher --max-shared-results."
            )
        if not self._has_room(coming.total()):
            raise BadInput(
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
    return (len(job.pending) + job.running) * max(_LEAST_BYTES, _BYTES_A_PIXEL * pixels)
