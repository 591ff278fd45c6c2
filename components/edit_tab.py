"""The Edit tab: pictures, and an instruction that says how to change them."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import gradio as gr

from app.requests import EditRequest
from components.pictures import picture_box
from components.results import Before, Results
from components.studio import Form
from components.task_tab import TaskTab, Updates

# With and without the demo models: each instruction, and its picture.
_EXAMPLES = {
    True: {"make the circle red": "shapes.png", "make the background yellow": "shapes.png"},
    False: {"make it a snowy winter night": "house.png", "turn it into a photograph": "house.png"},
}
_MORE_PICTURES = ("Second picture", "Third picture")
_KEYS = [f"image_{index}" for index in range(EditRequest.options()["images"].most_items or 1)]


class EditTab(TaskTab):
    task = EditRequest
    title = "Edit"
    batch_uses = MappingProxyType({_KEYS[0]: "Picture"})

    @property
    def inputs(self) -> list[Any]:
        return [self.form[key] for key in _KEYS]

    def _lay_out(self) -> None:
        studio, form = self._studio, self.form
        self._examples = _EXAMPLES[studio.settings.demo]
        with gr.Row():
            with gr.Column(min_width=300):
                hint = "Drop the picture to edit here, or click to upload it."
                form[_KEYS[0]] = picture_box(studio, "Picture", hint, "edit-image", 300)
                self._prompt("Instruction", next(iter(self._examples)))
                self._buttons(list(self._examples))
                with gr.Row():
                    hint = "Optional. The instruction can refer to it."
                    for number, (key, label) in enumerate(
                        zip(_KEYS[1:], _MORE_PICTURES, strict=True), 2
                    ):
                        form[key] = picture_box(studio, label, hint, f"edit-image-{number}", 180)
            with gr.Column(min_width=300):
                self.results = Results(studio, self.kind, _before)
        with gr.Row(elem_classes="folds"):
            with gr.Column(min_width=300), gr.Accordion("Size and sampling", open=False):
                self._sampling()
            with gr.Column(min_width=300):
                self._model_fold()
                self._batch_fold()

    def _wire(self) -> None:
        self._start_on(self._generate.click)
        for button, (prompt, file) in zip(self._tries, self._examples.items(), strict=True):
            self._try_picture(button, prompt, file)

    def _taken(self, path: Path, request: gr.Request) -> Updates:
        return {self.inputs[0]: self._published(path, request)}

    def _with_inputs(self, inputs: Mapping[str, Path], caller: gr.Request) -> Updates:
        boxes = {f"images.{index}": box for index, box in enumerate(self.inputs)}
        return {boxes[slot]: self._published(path, caller) for slot, path in inputs.items()}

    def _read(self, values: Form) -> dict[str, Any]:
        images = [values[key] for key in _KEYS if values[key] is not None]
        # Left out if there are none, so that the forecast is for the picture that will come.
        return super()._read(values) | ({"images": images} if images else {})

    def _shown(self, request: EditRequest) -> Form:
        """A picture that the request did without is cleared, as it would change the result."""
        return super()._shown(request) | dict.fromkeys(_KEYS[len(request.images) :])

    def _sizing_keys(self) -> list[str]:
        return [*super()._sizing_keys(), *_KEYS]


def _before(request: EditRequest) -> Before | None:
    return (Path(str(request.images[0])), None) if request.images else None
