"""Jobs in the API: a call that waits for its job, and the answers about stored ones."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardstudio.engine import Job
from shardstudio.engine.queue.summaries import Summary
from shardstudio.engine.wording import counted, ending_text, progress_text
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Cancelled, Done, Failed, Notice, Progress, Queued, Saved
from shardstudio.requests.batches import Batch
from shardstudio.store.jobs import Result
from shardstudio_ui.studio import Studio

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.1
# Gradio notices a closed connection only at a yield, but each one takes the event loop's time.
_WAITING_SECONDS, _RUNNING_SECONDS = 3.0, 0.3
_MOST_ENDED = 100
# Not asyncio's few, or a call that is over a limit would wait for its refusal.
_submitting = ThreadPoolExecutor(10**4)


class JobCancelled(StudioError):
    def __init__(self, message: str = "The job was cancelled.") -> None:
        super().__init__(message)


@dataclass
class Call:
    """What a waiting call knows of its job."""

    progress: Progress | Queued = field(default_factory=lambda: Progress("Preparing"))
    notices: list[str] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    files: list[str] | None = None  # once it is done

    @property
    def info(self) -> dict[str, Any]:
        return {
            "status": progress_text(self.progress) if self.files is None else "Done",
            "seeds": [saved.seed for saved in self.saved],
            "notices": list(self.notices),
        }


async def in_own_thread(function: Callable[..., _Result], *arguments: Any) -> _Result:
    return await asyncio.wrap_future(_submitting.submit(function, *arguments))


async def start(studio: Studio, batch: Batch, visitor: str) -> dict[str, Any]:
    """For ``wait=False``."""

    def submit() -> dict[str, Any]:
        return job_info(studio, studio.engine.submit(batch, visitor).id, visitor)

    return await in_own_thread(submit)


async def follow(studio: Studio, batch: Batch, visitor: str) -> AsyncGenerator[Call, None]:
    """Yields whenever there is news, without holding a thread. Leaving cancels the job."""
    engine, call = studio.engine, Call()

    def update(event: Progress | Notice) -> None:
        call.progress = event if isinstance(event, Progress) else call.progress

    submitted = _submitting.submit(engine.submit, batch, visitor, update=update)
    try:
        accepted = asyncio.wrap_future(submitted)
        while not (await asyncio.wait([accepted], timeout=_WAITING_SECONDS / 3))[0]:
            yield call
        job, shown = accepted.result(), 0.0
        while not _take_events(job, call):
            pause = _RUNNING_SECONDS if job.running else _WAITING_SECONDS
            is_news = job.running and job.progress != call.progress
            if is_news or time.monotonic() - shown >= pause:
                call.progress, shown = engine.progress(job), time.monotonic()
                yield call
            await asyncio.sleep(_POLL_SECONDS if job.started else 3 * _POLL_SECONDS)
        await asyncio.to_thread(_leave_out_deleted, call)
        results = [Result(saved.picture, saved.path.name, saved.seed) for saved in call.saved]
        arguments = studio, visitor, job.id, results, call.notices
        call.files = await asyncio.to_thread(_published, *arguments)
        yield call
    finally:
        submitted.add_done_callback(functools.partial(_cancel, engine.cancel))


def job_info(studio: Studio, job_id: object, visitor: str) -> dict[str, Any]:
    engine = studio.engine
    [summary] = engine.summed_up([engine.row(job_id, visitor)])
    return _info(summary)


def job_with_pictures(
    studio: Studio, job_id: object, skip: int, visitor: str
) -> tuple[list[str], dict[str, Any]]:
    """In the order in which they were saved, so that a caller can skip those that it has."""
    info, store = job_info(studio, job_id, visitor), studio.engine.store
    folder = store.history.folder(visitor)
    results = store.jobs.results(info["id"])[skip : info["made"]]
    results = [result for result in results if (folder / result.name).is_file()]
    info["seeds"], info["numbers"] = [r.seed for r in results], [r.picture for r in results]
    return _published(studio, visitor, info["id"], results, info["notices"]), info


def all_jobs(studio: Studio, visitor: str) -> list[dict[str, Any]]:
    return [_info(summary) for summary in studio.engine.summaries(visitor, _MOST_ENDED)]


def cancel_job(studio: Studio, job_id: object, visitor: str) -> dict[str, Any]:
    """A job that has ended stays as it is."""
    if job := studio.engine.find(studio.engine.row(job_id, visitor).id):
        studio.engine.cancel(job)
    return job_info(studio, job_id, visitor)


def _info(summary: Summary) -> dict[str, Any]:
    row, progress = summary.row, summary.progress
    return {
        "id": row.id,
        "pipeline": row.task,
        "prompt": row.prompt,
        "state": summary.state,
        "status": progress_text(progress) if progress else ending_text(row),
        "pictures": row.pictures,
        "made": row.made,
        "wait_seconds": progress.wait_seconds if isinstance(progress, Queued) else None,
        "seconds_left": summary.seconds_left,
        "accepted": row.accepted,
        "notices": summary.notices,
    }


def _take_events(job: Job, call: Call) -> bool:
    """Whether the job is done. Raises StudioError if it has ended otherwise."""
    for event in job.poll(0):
        if isinstance(event, Notice):
            call.notices.append(event.text)
        elif isinstance(event, Saved):
            call.saved = sorted([*call.saved, event], key=lambda saved: saved.picture)
        elif isinstance(event, Done):
            return True
        elif isinstance(event, Failed):
            raise (BadInput if event.bad_input else StudioError)(event.message)
        elif isinstance(event, Cancelled):
            raise JobCancelled
    return False


def _leave_out_deleted(call: Call) -> None:
    """History shows a job's first pictures while its call still waits for the last."""
    kept = [saved for saved in call.saved if saved.path.is_file()]
    if not kept:
        raise JobCancelled("The job's pictures were deleted from History.")
    if gone := len(call.saved) - len(kept):
        call.notices.append(f"Deleted from History meanwhile: {counted(gone, 'picture')}.")
    call.saved = kept


def _published(
    studio: Studio, visitor: str, job_id: str, results: Sequence[Result], notices: list[str]
) -> list[str]:
    """In the format and under the names that the job was asked for. It adds to ``notices``."""
    files = []
    try:
        for export in studio.engine.exporter.of_job(job_id, results):
            file, more = studio.downloads.picture(visitor, export)
            files.append(file)
            notices += [text for text in more if text not in notices]
        return files
    except StudioError as error:
        raise StudioError(f"{error} The job's pictures are in History.") from None


def _cancel(cancel: Callable[[Job], None], submitted: Any) -> None:
    if not (submitted.cancelled() or submitted.exception()):
        cancel(submitted.result())
