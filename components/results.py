"""A tab's Generate and Cancel, its progress, and its pictures."""

import base64
import contextlib
import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from app.engine import OWNER
from app.engine.wording import progress_text
from app.events import Cancelled, Done, Failed, Progress
from app.requests import Request
from app.units import seconds_text
from components.job_stream import JobView, follow
from components.studio import PRIVATE, Form, Studio, error, named, visitor_of

_PREVIEW_SIDE = 192


def buttons(kind: str) -> tuple[Any, Any]:
    with gr.Row(elem_classes="actions"):
        generate = gr.Button(
            "Generate", variant="primary", scale=3, min_width=120, elem_id=f"{kind}-generate"
        )
        cancel = gr.Button("Cancel", scale=1, min_width=90, elem_id=f"{kind}-cancel")
    return generate, cancel


class Results:
    def __init__(self, studio: Studio, kind: str) -> None:
        self._studio, self._kind = studio, kind
        self.gallery = gr.Gallery(
            label="Result",
            elem_id=f"{kind}-result",
            elem_classes="result",
            format="png",
            preview=True,
            interactive=False,
            object_fit="contain",
            height=420,
            buttons=["download", "fullscreen"],
        )
        self.status = gr.HTML(elem_id=f"{kind}-status")
        self.paths, self.chosen, self.request = gr.State([]), gr.State(None), gr.State(None)
        with gr.Row(visible=False) as self._sends:
            self.to_inpaint = gr.Button(
                "Inpaint this", size="sm", min_width=120, elem_id=f"{kind}-to-inpaint"
            )
            self.to_flux = gr.Button(
                "Steer Flux with this", size="sm", min_width=120, elem_id=f"{kind}-to-flux"
            )
        self.gallery.select(choose, self.paths, self.chosen, **PRIVATE)

    def bind(
        self, cancel: Any, form: Form, make_request: Callable[[Form], Request]
    ) -> Callable[..., Any]:
        """Returns a function that makes an event start a job."""
        studio = self._studio

        async def run(values: Form, request: gr.Request) -> AsyncGenerator[dict[Any, Any], None]:
            visitor, view, shown = visitor_of(request), JobView(), 0
            following = follow(
                studio,
                lambda: make_request(values),
                visitor,
                view,
                previews=True,
                outlives_caller=visitor == OWNER,
            )
            try:
                async with contextlib.aclosing(following):
                    async for _ in following:
                        updates: dict[Any, Any] = {self.status: status_html(view)}
                        if view.job and len(view.files) > shown:
                            updates[self.request] = view.job.resolved.request
                            shown, paths = len(view.files), [saved.path for saved in view.saved]
                            captioned = [
                                (f, f"Seed {s.seed}")
                                for f, s in zip(view.files, view.saved, strict=True)
                            ]
                            updates[self.gallery] = gr.update(
                                value=captioned, selected_index=shown - 1
                            )
                            updates |= {
                                self.paths: paths,
                                self.chosen: paths[-1],
                                self._sends: gr.update(visible=True),
                            }
                        yield updates
            except gr.Error as refusal:
                # In the status line, which stays; its text is already escaped.
                yield {
                    self.status: f'<div class="status failed" role="alert">{refusal.message}</div>'
                }

        def stop(request: gr.Request) -> None:
            for job in studio.engine.jobs(visitor_of(request)):
                if job.resolved.request.kind == self._kind:
                    studio.engine.cancel(job)

        def start_on(trigger: Any, **overrides: Any) -> Any:
            async def start(
                data: dict[Any, Any], request: gr.Request
            ) -> AsyncIterator[dict[Any, Any]]:
                async with contextlib.aclosing(
                    run(named(form, data) | overrides, request)
                ) as running:
                    async for updates in running:
                        yield updates

            outputs = [
                self.status,
                self.gallery,
                self.paths,
                self.chosen,
                self.request,
                self._sends,
            ]
            return trigger(start, set(form.values()), outputs, **PRIVATE)

        cancel.click(stop, **PRIVATE)
        return start_on


def choose(paths: list[Path], selection: gr.SelectData) -> Path:
    if not (isinstance(selection.index, int) and 0 <= selection.index < len(paths)):
        raise error("That picture is no longer listed. Reload the page.")
    return paths[selection.index]


def status_html(view: JobView) -> str:
    notices = "".join(f'<p class="notice">{escape(text)}</p>' for text in view.notices)
    if isinstance(view.ending, Failed):
        return (
            f'<div class="status failed" role="alert">{escape(view.ending.message)}</div>{notices}'
        )
    if isinstance(view.ending, Cancelled):
        return (
            '<div class="status">'
            f"Cancelled.{' Finished pictures are kept.' * bool(view.saved)}</div>"
        )
    if isinstance(view.ending, Done):
        return (
            f'<div class="status done">Done in {seconds_text(view.ending.seconds)}.</div>{notices}'
        )
    progress, bar, preview = view.progress, "<progress></progress>", ""
    if isinstance(progress, Progress) and progress.total:
        bar = f'<progress max="{progress.total}" value="{progress.done}"></progress>'
    if isinstance(progress, Progress) and progress.preview:
        # Inline, so that previews leave no files behind.
        small, data = progress.preview.copy(), io.BytesIO()
        small.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        small.save(data, "JPEG", quality=85)
        preview = (
            '<img alt="Live preview" '
            f'src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'
        )
    text = progress_text(progress, view.job.resolved.request.pictures if view.job else 1)
    return (
        f'<div class="status running">{preview}<div><span>{escape(text)}</span>{bar}</div></div>'
        f"{notices}"
    )
