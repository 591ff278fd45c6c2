"""Jobs as their visitors see them, in the page and in the API."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardstudio.engine.queue.job import Job, effort
from shardstudio.engine.queue.scheduler import Scheduler
from shardstudio.events import Progress, Queued
from shardstudio.store.jobs import JobRow

State = Literal["waiting", "running", "done", "failed", "cancelled"]
PAUSED = Progress("Paused by the owner")


@dataclass(frozen=True)
class Summary:
    row: JobRow
    state: State
    notices: list[str]
    progress: Progress | Queued | None = None  # until it ends
    seconds_left: float | None = None  # estimated, until its last picture

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")


class Counts(NamedTuple):
    """One visitor's open jobs."""

    jobs: int
    pictures: int  # that are still to make


def summary_of(row: JobRow, job: Job | None, scheduler: Scheduler) -> Summary:
    """Call it under the engine's lock. The job may have begun or ended since its row was read."""
    if row.state != "open":
        return Summary(row, row.state, row.notices)
    if job is None or job.outcome:
        return Summary(row, "running", row.notices, Progress("Finishing"))
    progress = progress_of(job, scheduler)
    is_running = bool(job.running or scheduler.placing is job or job.started)
    is_running &= progress is not PAUSED and not scheduler.held
    state: State = "running" if is_running else "waiting"
    is_stopped = scheduler.paused or scheduler.held
    left = None if is_stopped else _wait(job, len(job.pending), scheduler)[1]
    return Summary(row, state, list(job.notices), progress, left)


def progress_of(job: Job, scheduler: Scheduler) -> Progress | Queued:
    if scheduler.held:
        return scheduler.held
    if job.running or scheduler.placing is job or job.models in scheduler.downloading:
        return job.progress
    if scheduler.paused:
        return PAUSED
    position, seconds = _wait(job, 0, scheduler)
    return Queued(position, seconds) if position else Progress("Preparing")


def _wait(job: Job, picture: int, scheduler: Scheduler) -> tuple[int, float | None]:
    """How many jobs come before one of its waiting pictures, and for how long."""
    queue = scheduler.queue
    ahead: dict[Job, float] = {
        other: count
        for other, count in queue.ahead(job, picture)
        if other is job or other.models not in scheduler.downloading
    }
    for other in queue.jobs:
        if other.running:
            progress, begun = other.progress, other.pictures_left - len(other.pending)
            done = progress.done / progress.total if progress.total else 0
            ahead[other] = max(0, ahead.get(other, 0) + begun - done)
    seconds = 0.0
    for other, count in ahead.items():
        needs = other.known_needs
        if not (needs and (rate := scheduler.seconds_per_effort.get(needs.pipeline))):
            return len(ahead), None
        seconds += count * rate * effort(needs.work) * needs.work.tiles
    return len(ahead), seconds
