"""A tab's job: its progress, its pictures, and the buttons that send one to another tab."""

import base64
import contextlib
import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app.engine import OWNER
from app.engine.wording import progress_text
from app.events import Cancelled, Done, Failed, Progress
from app.imaging.control import Size
from app.imaging.reading import read_picture
from app.requests import EditRequest, FluxRequest, InpaintRequest, Request
from app.units import seconds_text
from components.job_stream import JobView, follow
from components.pictures import for_screen
from components.studio import PRIVATE, Form, Studio, error, named, on, visitor_of

_PREVIEW_SIDE = 192
_COMPARED_SIDE = 2048
_SENDS = {
    EditRequest.kind: "Edit this",
    InpaintRequest.kind: "Inpaint this",
    FluxRequest.kind: "Steer Flux with this",
}


def send_buttons(source: str) -> dict[str, Any]:
    """By the task that each sends the chosen picture to."""
    return {
        task: gr.Button(label, size="sm", min_width=100, elem_id=f"{source}-to-{task}")
        for task, label in _SENDS.items()
    }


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
        with gr.Row(visible=False, elem_classes="sends") as self._send_row:
            self.sends = send_buttons(kind)
        self.gallery.select(choose, self.paths, self.chosen, **PRIVATE)

    def compare_with(self, before: Callable[[Any, Size], Image.Image | None]) -> None:
        """Adds a slider. ``before`` gives a request's own picture, at the size of its result."""
        slider = gr.ImageSlider(
            label="Before and after",
            interactive=False,
            visible=False,
            format="png",
            max_height=420,
            elem_id=f"{self._kind}-compare",
            buttons=["fullscreen"],
        )

        def compare(values: Form, request: gr.Request) -> Any:
            if not (values["made_by"] and values["after"]):
                return gr.skip()
            after = read_picture(values["after"]).flattened()
            if (original := before(values["made_by"], after.size)) is None:
                return gr.update(value=None, visible=False)
            pair = tuple(
                self._studio.files.show(visitor_of(request), for_screen(image, _COMPARED_SIDE))
                for image in (original, after)
            )
            return gr.update(value=pair, visible=True)

        inputs = {"made_by": self.request, "after": self.chosen}
        on([self.chosen.change], compare, inputs, slider, trigger_mode="always_last")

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
                                self._send_row: gr.update(visible=True),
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
                self._send_row,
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
