"""Shows a visitor's stored jobs, in the list and in each tab, and starts and cancels them.

A page keeps nothing of a job itself, so a reload and a second tab show the same.
"""

import base64
import io
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import gradio as gr

from shardstudio.engine import OWNER
from shardstudio.engine.queue.faults import NOT_MADE
from shardstudio.engine.queue.summaries import Counts, Summary
from shardstudio.engine.wording import counted, ending_text, progress_text
from shardstudio.errors import StudioError, without_secrets
from shardstudio.events import Notice, Progress, Queued
from shardstudio.requests.batches import Batch
from shardstudio.requests.upscale import UpscaleRequest
from shardstudio.units import seconds_text
from shardstudio_ui.server.routes import address
from shardstudio_ui.studio import PRIVATE, Form, Studio, error, explained, named, visitor_of
from shardstudio_ui.widgets import live
from shardstudio_ui.widgets.actions import action_list, action_of, button, say_what_stays
from shardstudio_ui.widgets.live import Live, Part, PerPage, Poll
from shardstudio_ui.widgets.results import Results, Shown

Updates = dict[Any, Any]  # by component
_DOUBLE_CLICK_SECONDS = 0.7
_MOST_ENDED = 8
_MOST_REMOVABLE = 24
_PREVIEW_SIDE = 256
_MOST_VISITORS = 12
_ACTIONS = {"front": "To front", "cancel": "Cancel", "retry": "Retry"}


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
            yield Part(self._list, refusal_html(str(cause)))
            return
        poll.is_busy = bool(page.arriving) or any(_is_at_work(job) for job in jobs)
        listed = _listed(jobs, engine.summed_up(removable))
        yield Part(self._list, _queue_html(listed, visitor, engine.paused, engine.counts()))
        deleted = engine.store.history.removed[visitor]
        for task, results in self._results.items():
            own = [job for job in jobs if job.row.task == task]
            yield Part(self._statuses[task], _status(page, task, own))
            yield results.part(_shown(own, page.asked.get(task), deleted), visitor)
            yield Part(results.viewer, _preview_of(_leading(own)), prop="answer")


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
    text = refusal_html(refusal) if is_current else ""
    if job and job.is_open:
        return text + _status_html(job, sum(other.is_open for other in jobs) - 1)
    if progress := page.arriving.get(task):
        return text + _progress_html(progress)
    return text or (_status_html(job, 0) if job else "")


def _shown(jobs: Sequence[Summary], asked: tuple[str, float] | None, deleted: int) -> Shown:
    saved = [(job.row.id, job.row.last_saved) for job in jobs if job.row.last_saved]
    return Shown(tuple(sorted(saved, key=lambda job: -job[1])), asked, deleted)


def refusal_html(text: str) -> str:
    return f'<div class="status failed" role="alert">{escape(without_secrets(text))}</div>'


def _progress_html(progress: Progress | Queued, pictures: int = 1, more: int = 0) -> str:
    """``more`` is how many of the tab's jobs wait behind it."""
    bar = "<progress></progress>"
    if isinstance(progress, Progress) and progress.total:
        bar = f'<progress max="{progress.total}" value="{progress.done}"></progress>'
    text = progress_text(progress, pictures)
    if more:
        text += f". {counted(more, 'more job')} to come"
    return f'<div class="status running"><span>{escape(text)}</span>{bar}</div>'


def _status_html(job: Summary, more: int) -> str:
    news = (text for text in job.notices if text.removeprefix(NOT_MADE) not in job.row.message)
    notices = "".join(f'<p class="notice">{escape(text)}</p>' for text in news)
    if job.progress:
        return _progress_html(job.progress, job.row.pictures, more) + notices
    if job.state == "failed":
        return refusal_html(job.row.message) + notices
    if job.state == "cancelled":
        return f'<div class="status">{ending_text(job.row)}</div>'
    return f'<div class="status done">{ending_text(job.row)}</div>{notices}'


def _queue_html(
    jobs: Sequence[Summary], visitor: str, paused: bool, counts: Mapping[str, Counts]
) -> str:
    waiting = [job for job in jobs if job.is_open]
    rows = "".join(_row(job, is_first=n == 0) for n, job in enumerate(jobs))
    rows = f'<ul class="jobs">{rows}</ul>' if rows else '<p class="hint">Your jobs appear here.</p>'
    total = f": {counted(len(waiting), 'open job')}" if waiting else ""
    switch, notice = "", ""
    if visitor == OWNER:
        switch = button("resume", "", "Resume") if paused else button("pause", "", "Pause")
    if paused:
        notice = '<p class="notice">The queue is paused. No new picture starts.</p>'
    others = _everyone(counts) if visitor == OWNER else ""
    # Each part keeps its place, so that the list keeps its scroll position.
    return (
        f'<div class="panel queue"><h2>Queue{total}{switch}</h2><div>{notice}</div>'
        f"<div>{others}</div>{rows}</div>"
    )


def _everyone(counts: Mapping[str, Counts]) -> str:
    if not counts.keys() - {OWNER}:
        return ""
    busiest = sorted(counts.items(), key=lambda item: -item[1].pictures)
    lines = [
        f"{'You' if name == OWNER else f'Visitor {name[:4]}'}: {_counts_text(own)}"
        for name, own in busiest[:_MOST_VISITORS]
    ]
    if more := len(busiest[_MOST_VISITORS:]):
        lines.append(f"and {more} more")
    total = Counts(*map(sum, zip(*counts.values(), strict=True)))
    return (
        f'<p class="hint everyone"><b>Everyone: {_counts_text(total)}.</b> {"; ".join(lines)}.</p>'
    )


def _counts_text(counts: Counts) -> str:
    return f"{counted(counts.jobs, 'job')}, {counted(counts.pictures, 'picture')}"


def _row(job: Summary, is_first: bool) -> str:
    row, actions, bar = job.row, [], ""
    if job.is_open:
        actions = ["cancel"] if is_first else ["front", "cancel"]
        made, progress = float(row.made), job.progress
        if isinstance(progress, Progress) and progress.picture is not None:
            made += progress.done / (progress.total + 1)
        bar = f'<progress max="{row.pictures}" value="{made:.2f}"></progress>'
    elif job.state != "done":
        actions = ["retry"]
    buttons = "".join(button(action, row.id, _ACTIONS[action]) for action in actions)
    if row.last_name and row.made > 1 and not job.is_open:
        name = escape(row.last_name)
        buttons += f'<button type="button" data-download="{name}">Download…</button>'
    if not (job.is_open or row.last_name):
        question = "Remove this job for good, with its prompt and its input pictures?"
        buttons += button("remove", row.id, "Remove", data_question=question)
    blank = "Upscale" if row.task == UpscaleRequest.kind else "No prompt"
    prompt, text = escape(row.prompt) or f"<i>{blank}</i>", escape(_job_text(job))
    return (
        f'<li class="job {job.state}">{_thumbnail(job)}<div>'
        f'<p class="prompt" title="{escape(row.prompt)}">{prompt}</p>'
        f'<p class="hint" title="{text}">{text}</p>{bar}</div><div>{buttons}</div></li>'
    )


def _job_text(job: Summary) -> str:
    row = job.row
    made = f"{row.made} of {row.pictures} made. " if row.pictures > 1 else ""
    if job.progress is None:
        return made + ending_text(row)
    text = made + progress_text(job.progress)
    if job.seconds_left and (row.pictures > 1 or not isinstance(job.progress, Queued)):
        text += f". Ends in about {seconds_text(job.seconds_left)}"
    return text


def _thumbnail(job: Summary) -> str:
    """Its latest picture, or else its input."""
    row = job.row
    if row.last_name:
        source = address("thumbnail", row.last_name, row.last_saved)
        image = f'<img alt="" loading="lazy" src="{source}">'
        return button("show", row.id, image, class_="thumb", aria_label="Show its pictures")
    image = f'<img alt="" loading="lazy" src="{address("input", row.source or "")}">'
    return f'<span class="thumb">{image if row.source else ""}</span>'


def _preview_of(job: Summary | None) -> str:
    """As JSON. It is inline, so that previews leave no files behind."""
    if not (job and isinstance(job.progress, Progress) and job.progress.preview):
        return "null"
    small, data = job.progress.preview.copy(), io.BytesIO()
    small.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    small.save(data, "JPEG", quality=85)
    return json.dumps(f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}")
