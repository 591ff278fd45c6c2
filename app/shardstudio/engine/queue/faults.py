"""What an error costs: another try, some pictures, or the job. It needs the engine's lock."""

import logging
from collections.abc import Sequence

from shardstudio.engine.fleet.deployment import Deployment, FilesRewritten
from shardstudio.engine.fleet.fleet import Fleet
from shardstudio.engine.fleet.processes import WorkerFailed
from shardstudio.engine.queue.job import Job
from shardstudio.errors import BadInput, DoesNotFit, StudioError, without_secrets
from shardstudio.events import Failed, Notice

NOT_MADE = "Not made: "
_log = logging.getLogger(__name__)
_MOST_IN_A_ROW = 3  # then the fault is not with single pictures


def may_try_again(
    job: Job, picture: object, error: Exception, fleet: Fleet, deployment: Deployment | None
) -> bool:
    """After the first loss of a worker or change of a file, and when memory first runs out.

    ``picture`` is its number, with that of the tile if it has several.
    """
    if isinstance(error, FilesRewritten):
        job.losses[picture] += 1
        job.emit(Notice(f"{error.name} was overwritten. The remaining pictures use the new file."))
        return job.losses[picture] == 1
    if not isinstance(error, WorkerFailed):
        return False
    if error.failure.is_loss:
        job.losses[picture] += 1
        if job.losses[picture] == 1:
            job.emit(Notice("A worker process ended unexpectedly. Its pictures are tried again."))
        return job.losses[picture] == 1
    if error.failure.kind != "memory":
        return False
    # Several pictures in flight on the same plan count as one attempt.
    same_attempt = deployment is not None and deployment.retired
    if job.attempt:
        fleet.ran_out(job.attempt, error.failure.cards, deployment)
    if deployment:
        deployment.retired = True
    if job.retried and not same_attempt:
        return False
    job.retried = True
    job.emit(Notice(f"{_out_of_memory(error.failure.cards)}. Trying again with more headroom."))
    return True


def failure_of(job: Job, error: Exception) -> Failed:
    if isinstance(error, WorkerFailed) and error.failure.kind == "memory":
        error = StudioError(
            f"{_out_of_memory(error.failure.cards)} twice, the second time with more headroom. "
            "Close other programs that use it, choose a smaller size, or try again, which leaves "
            "more still."
        )
    if isinstance(error, DoesNotFit) and job.retried:  # the request was not at fault
        error = StudioError(str(error))
    if not isinstance(error, StudioError):
        _log.error("A job failed", exc_info=error)
        error = StudioError(f"The job failed with {type(error).__name__}: {error}")
    return Failed(without_secrets(str(error)), isinstance(error, BadInput))


def fail_variant(job: Job, picture: int, failure: Failed) -> None:
    """With the waiting pictures of the same file and settings. The job's others go on."""
    variant = job.batch.position(picture).variant
    alike = [n for n in job.pending if job.batch.position(n).variant == variant]
    for number in alike:
        job.pending.remove(number)
    fail_pictures(job, [picture, *alike], failure)


def fail_pictures(job: Job, pictures: Sequence[int], failure: Failed) -> None:
    batch = job.batch
    if batch.variants > 1:
        names = ", ".join(batch.labels(pictures[0]))
        failure = Failed(f"{names}: {failure.message}", failure.bad_input)
        job.emit(Notice(NOT_MADE + failure.message))
    job.failures |= dict.fromkeys(pictures, failure)
    for number in pictures:
        job.tiled.pop(number, None)


def is_loss(error: Exception) -> bool:
    return isinstance(error, WorkerFailed) and error.failure.is_loss


def is_hopeless(job: Job, error: Exception) -> bool:
    """Counts a failure of the GPUs' work. Each may cost a load, so a long job must not go on."""
    if not (isinstance(error, DoesNotFit) and job.batch.sweeps):  # another value may fit
        job.failures_in_a_row += 1
    return job.failures_in_a_row >= _MOST_IN_A_ROW


def summed_up(job: Job) -> Failed:
    first, total = next(iter(job.failures.values())), job.batch.pictures
    is_input = all(failure.bad_input for failure in job.failures.values())
    missing = total - sum(number < total for number in job.made)
    if missing == total and job.batch.variants == 1:
        return first
    return Failed(f"{missing} of {total} pictures could not be made. {first.message}", is_input)


def _out_of_memory(cards: Sequence[int]) -> str:
    return f"GPU {cards[0]} ran out of memory" if len(cards) == 1 else "A GPU ran out of memory"
