"""Jobs as HTML: a tab's status line, and the list of the queue."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from html import escape

from shardstudio.engine import OWNER
from shardstudio.engine.queue.faults import NOT_MADE
from shardstudio.engine.queue.summaries import Counts, Summary
from shardstudio.engine.wording import counted, ending_text, progress_text
from shardstudio.errors import without_secrets
from shardstudio.events import Progress, Queued
from shardstudio.units import seconds_text
from shardstudio_ui.server.routes import address
from shardstudio_ui.widgets import button

_PREVIEW_SIDE = 256
_MOST_VISITORS = 12
_ACTIONS = {"front": "To front", "cancel": "Cancel", "retry": "Retry"}


def refusal_html(text: str) -> str:
    return f'<div class="status failed" role="alert">{escape(without_secrets(text))}</div>'


def progress_html(progress: Progress | Queued, pictures: int = 1, more: int = 0) -> str:
    """``more`` is how many of the tab's jobs wait behind it."""
    bar = "<progress></progress>"
    if isinstance(progress, Progress) and progress.total:
        bar = f'<progress max="{progress.total}" value="{progress.done}"></progress>'
    text = progress_text(progress, pictures)
    if more:
        text += f". {counted(more, 'more job')} to come"
    return f'<div class="status running"><span>{escape(text)}</span>{bar}</div>'


def status_html(job: Summary, more: int) -> str:
    news = (text for text in job.notices if text.removeprefix(NOT_MADE) not in job.row.message)
    notices = "".join(f'<p class="notice">{escape(text)}</p>' for text in news)
    if job.progress:
        return progress_html(job.progress, job.row.pictures, more) + notices
    if job.state == "failed":
        return refusal_html(job.row.message) + notices
    if job.state == "cancelled":
        return f'<div class="status">{ending_text(job.row)}</div>'
    return f'<div class="status done">{ending_text(job.row)}</div>{notices}'


def queue_html(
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
    if not (job.is_open or row.last_name):
        question = "Remove this job for good, with its prompt and its input pictures?"
        buttons += button("remove", row.id, "Remove", data_question=question)
    prompt, text = escape(row.prompt) or "<i>No prompt</i>", escape(_job_text(job))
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


def preview_of(job: Summary | None) -> str:
    """As JSON. It is inline, so that previews leave no files behind."""
    if not (job and isinstance(job.progress, Progress) and job.progress.preview):
        return "null"
    small, data = job.progress.preview.copy(), io.BytesIO()
    small.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    small.save(data, "JPEG", quality=85)
    return json.dumps(f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}")
