"""A tab's pictures, and the buttons that send one to another tab."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from app.batches import Batch
from app.imaging import views
from app.requests import EditRequest, FluxRequest, InpaintRequest
from app.store.jobs import Result
from components.studio import PRIVATE, Form, Studio, error, on, visitor_of

# A request's own picture, and where that lies in a result; or None, if it was cropped to fill it.
Before = tuple[Path, tuple[int, int] | None]
_MOST_SHOWN = 64  # the latest of a job; History has them all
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
    def __init__(
        self, studio: Studio, kind: str, before: Callable[[Any], Before | None] | None = None
    ) -> None:
        """With ``before``, a slider compares each result with the picture that it came from."""
        self._studio, self._before = studio, before
        self._gallery = gr.Gallery(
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
        self.shown = gr.State(None)  # the queue's view sets it; it starts with a job's id
        self.chosen, self._befores = gr.State(None), gr.State({})  # by each picture's path
        with gr.Row(visible=False, elem_classes="sends") as send_row:
            self.sends = send_buttons(kind)
        self._gallery.select(_choose, self._befores, self.chosen, **PRIVATE)
        outputs = [self._gallery, self._befores, self.chosen, send_row]
        inputs = {"shown": self.shown, "listed": self._befores, "chosen": self.chosen}
        on([self.shown.change], self._show, inputs, outputs, trigger_mode="always_last")
        if before:
            self._add_slider(kind)

    def _show(self, values: Form, request: gr.Request) -> Any:
        if not values["shown"]:
            return gr.update(value=None, selected_index=None), {}, None, gr.update(visible=False)
        visitor, store, job_id = visitor_of(request), self._studio.engine.store, values["shown"][0]
        batch, folder = store.jobs.spec(job_id).batch, store.history.folder(visitor)
        latest = store.jobs.results(job_id)[-_MOST_SHOWN:]
        results = {path: result for result in latest if (path := folder / result.name).is_file()}
        captioned = [
            (self._studio.files.publish(visitor, path), _caption(batch, result))
            for path, result in results.items()
        ]
        # The view follows the newest picture, unless the user has picked an earlier one.
        is_picked = values["chosen"] in list(values["listed"])[:-1] and values["chosen"] in results
        chosen = values["chosen"] if is_picked else next(reversed(results), None)
        return (
            gr.update(value=captioned, selected_index=chosen and list(results).index(chosen)),
            {path: self._before_of(batch, result) for path, result in results.items()},
            chosen,
            gr.update(visible=bool(results)),
        )

    def _before_of(self, batch: Batch, result: Result) -> Before | None:
        if self._before is None or result.seed is None:
            return None
        return self._before(batch.variant(batch.position(result.picture).variant))

    def _add_slider(self, kind: str) -> None:
        slider = gr.ImageSlider(
            label="Before and after",
            interactive=False,
            visible=False,
            format="png",
            max_height=420,
            elem_id=f"{kind}-compare",
            buttons=["fullscreen"],
        )

        def compare(values: Form, request: gr.Request) -> Any:
            studio, after = self._studio, values["after"]
            source, corner = values["befores"].get(after) or (None, None)
            if not (source and source.exists() and after.exists()):
                return gr.update(value=None, visible=False)
            pool = studio.engine.pool
            pair = pool.run(
                pool.pixels(source, after), views.before_and_after, source, after, corner
            )
            shown = tuple(studio.files.show(visitor_of(request), image) for image in pair)
            return gr.update(value=shown, visible=True)

        inputs = {"befores": self._befores, "after": self.chosen}
        on([self.chosen.change], compare, inputs, slider, trigger_mode="always_last")


def _choose(listed: dict[Path, Any], selection: gr.SelectData) -> Path:
    if not (isinstance(selection.index, int) and 0 <= selection.index < len(listed)):
        raise error("That picture is no longer listed. Reload the page.")
    return list(listed)[selection.index]


def _caption(batch: Batch, result: Result) -> str:
    if result.seed is None:
        return "Grid"
    return ", ".join([f"Seed {result.seed}", *batch.labels(result.picture)])
