"""The Edit tab: pictures, and an instruction that says how to change them."""

from pathlib import Path
from types import MappingProxyType
from typing import Any

import gradio as gr

from shardstudio.requests.tasks import EditRequest
from shardstudio_ui.studio import Form
from shardstudio_ui.tabs.task_tab import Inputs, TaskTab
from shardstudio_ui.widgets.pictures import EMPTY, picture_box
from shardstudio_ui.widgets.results import Before, Results

_MORE_PICTURES = ("Second picture", "Third picture")


class EditTab(TaskTab):
    task = EditRequest
    title = "Edit"
    names_its_model = False
    prompt_label = "Instruction"
    boxes = tuple(f"image_{n}" for n in range(EditRequest.options()["images"].most_items or 1))
    batch_uses = MappingProxyType({boxes[0]: "Picture"})
    examples = MappingProxyType(
        {
            True: {"make the circle red": "shapes", "make the background yellow": "shapes"},
            False: {"make it a snowy winter night": "house", "turn it into a photograph": "house"},
        }
    )

    def restore(self, request: Any, inputs: Inputs, visitor: str, now: Form) -> Form:
        """A picture that the request did without is cleared, as it would change the result."""
        values = super().restore(request, inputs, visitor, now)
        values |= dict.fromkeys(self.boxes[len(request.images) :], EMPTY)
        keys = {f"images.{index}": key for index, key in enumerate(self.boxes)}
        return values | {keys[slot]: self._stored(path, visitor) for slot, path in inputs.items()}

    def _settings(self) -> None:
        first, *others = self.boxes
        self.form[first] = picture_box("Picture", "Drop, paste or click", "edit-image")
        with gr.Row(elem_classes=["boxes", "low"]):
            for number, (key, label) in enumerate(zip(others, _MORE_PICTURES, strict=True), 2):
                self.form[key] = picture_box(label, "Optional", f"edit-image-{number}")
        self._model_size_and_seed()
        self._steps_and_loras()
        self._negative_prompt_and_sampler()

    def _stage(self) -> Results:
        hint = "Add a picture, say what should change, and press Generate."
        return Results(self._studio, self.kind, _before, hint=hint, takesDrops=True)

    def _read(self, values: Form) -> dict[str, Any]:
        images = [values[key] for key in self.boxes if values[key] is not None]
        # Left out if there are none, so that the forecast is for the picture that will come.
        return super()._read(values) | ({"images": images} if images else {})


def _before(request: EditRequest) -> Before | None:
    return (Path(str(request.images[0])), None) if request.images else None
