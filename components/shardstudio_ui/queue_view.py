"""Shows a visitor's stored jobs, in the list and in each tab, and starts and cancels them.

A page keeps nothing of a job itself, so a reload and a second tab show the same.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from shardstudio.engine.queue.summaries import Summary
from shardstudio.errors import StudioError
from shardstudio.events import Notice, Progress
from shardstudio.requests.batches import Batch
from shardstudio_ui.studio import PRIVATE, Form, Studio, error, explained, named, visitor_of
from shardstudio_ui.widgets import action_list, action_of, job_html, live, say_what_stays
from shardstudio_ui.widgets.live import Live, Part, PerPage, Poll
from shardstudio_ui.widgets.results import Results, Shown

Updates = dict[Any, Any]  # by component
_DOUBLE_CLICK_SECONDS = 0.7
_MOST_ENDED = 8
_MOST_REMOVABLE = 24


@dataclass
class _Page:
    """What belongs to one open page, by task. Handlers change it in place."""

    refusals: dict[str, tuple[str, float]] = field(default_factory=dict)  # each with its time
    leading: dict[str, str | None] = field(default_factory=dict)  # the open job in the status line
    arriving: dict[str, Progress] = field(default_factory=dict)  # a job that is being checked
    asked: dict[str, tuple[str, float]] = field(default_factory=dict)  # picked, and when
    cancelled: float = 0.0


class QueueView:
    def __init__(self, studio: Studio) -> None:
        """Make it before the tabs. ``render`` lays it out, and ``wire`` completes it."""
        self._studio, self._engine = studio, studio.engine
        self._pages = PerPage(_Page)
        self._results: dict[str, Results] = {}
        self._statuses: dict[str, Any] = {}
        self._clicking = threading.Lock()

    def render(self) -> None:
        self._list = action_list("queue")

    def add_tab(self, task: str, results: Results, status: Any, cancel: Any) -> None:
        def stop(request: gr.Request) -> None:
            page = self._pages.of(request.session_hash)
            with self._clicking:
                if time.monotonic() < page.cancelled + _DOUBLE_CLICK_SECONDS:
                    return
                page.cancelled = time.monotonic()
            jobs = self._engine.jobs(visitor_of(request))
            own = (job for job in jobs if job.batch.request.kind == task and not job.outcome)
            # A job that was accepted a moment ago may not be in the status line yet.
            if job := next((job for job in own if page.leading.get(task) in (job.id, None)), None):
                with explained():
                    self._engine.cancel(job)

        self._results[task], self._statuses[task] = results, status
        live.refresh_after(cancel.click(stop, trigger_mode="multiple", **PRIVATE))

    def start_on(
        self, trigger: Any, task: str, form: Form, make_batch: Callable[[Form, str], Batch]
    ) -> None:
        """``make_batch`` also gets the visitor."""

        def start(data: dict[Any, Any], request: gr.Request) -> None:
            page = self._pages.of(request.session_hash)

            def update(event: Progress | Notice) -> None:
                if isinstance(event, Progress):
                    page.arriving[task] = event

            page.refusals.pop(task, None)
            page.asked.pop(task, None)
            update(Progress("Preparing"))
            try:
                batch = make_batch(named(form, data), visitor_of(request))
                self._engine.submit(batch, visitor_of(request), previews=True, update=update)
            except StudioError as refusal:
                page.refusals[task] = str(refusal), time.time()
            finally:
                page.arriving.pop(task, None)

        live.refresh_after(trigger(start, set(form.values()), trigger_mode="multiple", **PRIVATE))

    def wire(self, feed: Live, switch_to: Callable[[str], Updates], switch: Sequence[Any]) -> None:
        def act(event: gr.EventData, request: gr.Request) -> Any:
            page = self._pages.of(request.session_hash)
            with explained():
                task = self._act(page, *action_of(event), visitor_of(request))
            return switch_to(task) if task else gr.skip()

        options = PRIVATE | {"api_name": "queue_action", "trigger_mode": "multiple"}
        live.refresh_after(self._list.click(act, None, list(switch), **options))
        feed.add(self._parts)

    def _act(self, page: _Page, action: str, job_id: str, visitor: str) -> str | None:
        """Returns the task whose tab to open, if any."""
        engine = self._engine
        if action in ("pause", "resume"):
            engine.pause(action == "pause", visitor)
            return None
        row = engine.row(job_id, visitor)
        if action == "show" and row.task in self._results:
            page.asked[row.task] = row.id, time.time()
            return row.task
        if action == "retry":
            engine.retry(row.id, visitor)
            page.refusals.pop(row.task, None)
            page.asked.pop(row.task, None)
        elif action == "remove":
            say_what_stays("Removed.", engine.remove(row.id, visitor))
        elif (job := engine.find(row.id)) is None:
            raise error("That job has ended already.")
        elif action == "cancel":
            engine.cancel(job)
        elif action == "front":
            engine.to_front(job)
        return None

    def _parts(self, poll: Poll) -> Iterator[Part]:
        engine, visitor, page = self._engine, poll.visitor, self._pages.of(poll.session)
        try:
            jobs = engine.summaries(visitor, _MOST_ENDED)
            removable = engine.store.jobs.without_pictures(visitor, _MOST_REMOVABLE)
        except StudioError as cause:
            yield Part(self._list, job_html.refusal_html(str(cause)))
            return
        poll.is_busy = bool(page.arriving) or any(_is_at_work(job) for job in jobs)
        listed = _listed(jobs, engine.summed_up(removable))
        yield Part(self._list, job_html.queue_html(listed, visitor, engine.paused, engine.counts()))
        deleted = engine.store.history.removed[visitor]
        for task, results in self._results.items():
            own = [job for job in jobs if job.row.task == task]
            yield Part(self._statuses[task], _status(page, task, own))
            yield results.part(_shown(own, page.asked.get(task), deleted), visitor)
            yield Part(results.viewer, job_html.preview_of(_leading(own)), prop="answer")


def _listed(jobs: Sequence[Summary], removable: Sequence[Summary]) -> list[Summary]:
    """A job without pictures stays in the list, as History offers no way to remove it."""
    latest = [job for job in jobs if not job.is_open][:_MOST_ENDED]
    listed = [*(job for job in jobs if job.is_open), *latest]
    ids = {job.row.id for job in listed}
    return listed + [job for job in removable if job.row.id not in ids]


def _is_at_work(job: Summary) -> bool:
    return job.state == "running" and isinstance(job.progress, Progress)


def _leading(jobs: Sequence[Summary]) -> Summary | None:
    """Of a tab's jobs, the one that its status line and its Cancel are for."""
    running = (job for job in jobs if job.state == "running")
    return next(running, None) or next(iter(jobs), None)


def _status(page: _Page, task: str, jobs: Sequence[Summary]) -> str:
    job, (refusal, refused) = _leading(jobs), page.refusals.get(task, ("", 0.0))
    page.leading[task] = job.row.id if job and job.is_open else None
    is_current = refusal and all(other.row.accepted < refused for other in jobs)
    text = job_html.refusal_html(refusal) if is_current else ""
    if job and job.is_open:
        return text + job_html.status_html(job, sum(other.is_open for other in jobs) - 1)
    if progress := page.arriving.get(task):
        return text + job_html.progress_html(progress)
    return text or (job_html.status_html(job, 0) if job else "")


def _shown(jobs: Sequence[Summary], asked: tuple[str, float] | None, deleted: int) -> Shown:
    saved = [(job.row.id, job.row.last_saved) for job in jobs if job.row.last_saved]
    return Shown(tuple(sorted(saved, key=lambda job: -job[1])), asked, deleted)
