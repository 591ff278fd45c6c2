"""Submits a request and follows its job, without holding a thread while it waits."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace

from app.engine import Job
from app.events import Ending, Notice, Progress, Queued, Saved
from app.requests import Request
from components.studio import Studio, explained

_POLL_SECONDS = 0.1
_POLLS_BETWEEN_YIELDS = 3  # Gradio notices a cancel or a closed tab only at a yield


@dataclass
class JobView:
    job: Job | None = None
    progress: Progress | Queued = field(default_factory=lambda: Progress("Preparing"))
    notices: list[str] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # the saved pictures, for this visitor to fetch
    ending: Ending | None = None


async def follow(
    studio: Studio,
    make_request: Callable[[], Request],
    visitor: str,
    view: JobView,
    *,
    previews: bool,
    outlives_caller: bool,
) -> AsyncGenerator[None, None]:
    """Yields whenever ``view`` is worth showing again."""
    engine, left = studio.engine, False

    def submit() -> None:
        def update(event: Progress | Notice) -> None:
            view.progress = event if isinstance(event, Progress) else view.progress

        view.job = engine.submit(make_request(), visitor, previews=previews, update=update)
        if left and not outlives_caller:
            engine.cancel(view.job)

    try:
        submitting = asyncio.ensure_future(asyncio.to_thread(submit))
        while not submitting.done():
            await asyncio.wait([submitting], timeout=_POLL_SECONDS * _POLLS_BETWEEN_YIELDS)
            if not submitting.done():
                yield
        with explained():
            submitting.result()
        job = view.job
        assert job is not None
        quiet = _POLLS_BETWEEN_YIELDS
        while view.ending is None:
            for event in (events := job.poll(0)):
                if isinstance(event, Progress):
                    view.progress = replace(
                        event, preview=event.preview or getattr(view.progress, "preview", None)
                    )
                elif isinstance(event, Notice):
                    view.notices.append(event.text)
                elif isinstance(event, Saved):
                    view.files.append(
                        await asyncio.to_thread(studio.files.publish, visitor, event.path)
                    )
                    view.saved.append(event)
                elif isinstance(event, Ending):
                    view.ending = event
            if events or (quiet := quiet + 1) >= _POLLS_BETWEEN_YIELDS:
                quiet, view.progress = 0, engine.standing(job) or view.progress
                yield
            await asyncio.sleep(0 if view.ending else _POLL_SECONDS)
    finally:
        left = True
        if view.job and not outlives_caller:
            engine.cancel(view.job)
