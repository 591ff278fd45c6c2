"""The inpainting tab: the canvas, and the settings of its mask."""

from pathlib import Path
from types import MappingProxyType
from typing import Any

import gradio as gr

from shardstudio.errors import StudioError, without_secrets
from shardstudio.requests.batches.sources import masks_among
from shardstudio.requests.tasks import InpaintRequest
from shardstudio_ui.studio import Form, on, visitor_of
from shardstudio_ui.tabs.form import examples
from shardstudio_ui.tabs.form.batch_fold import files_in, set_aside_on
from shardstudio_ui.tabs.task_tab import Inputs, TaskTab, Updates
from shardstudio_ui.widgets import fold, in_browser, script
from shardstudio_ui.widgets.canvas import (
    Canvas,
    answer_update,
    canvas_widget,
    mask_file,
    overlay_answer,
)
from shardstudio_ui.widgets.results import Before, Results

_PAINTED_FEATHER = 8  # a brush leaves a hard edge; the demo's pictures are too small for it
_BATCH = ("files", "masks")
_SHAPING = ("grow", "feather", "whole", "context", "size")  # with the canvas, they give the region
_SETTINGS = ("model", "base", *_SHAPING)


class InpaintTab(TaskTab):
    task = InpaintRequest
    title = "Inpaint"
    advised = (*TaskTab.advised, "strength")
    batch_uses = MappingProxyType({"image": "Picture"})
    examples = MappingProxyType(
        {
            True: {"a red circle": "scene", "yellow": "scene"},
            False: {"a hot air balloon": "house", "a storm cloud": "house"},
        }
    )

    @property
    def inputs(self) -> Form:
        return {"canvas": self.form["canvas"]}

    def take(self, path: Path, visitor: str) -> Form:
        return {"canvas": self._canvas(visitor, path).model_dump_json()}

    def example(self, name: str | None, visitor: str) -> Form:
        if name is None:
            return super().example(name, visitor)
        canvas = self._canvas(visitor, examples.file(name), examples.file(f"{name}-mask"))
        return {"canvas": canvas.model_dump_json()}

    def restore(self, request: Any, inputs: Inputs, visitor: str, now: Form) -> Form:
        canvas = Canvas() if "image" in inputs else Canvas.of(now["canvas"])
        if picture := inputs.get("image"):
            canvas = self._canvas(visitor, picture, inputs.get("mask"))
        canvas.invert, canvas.outpaint = request.invert, request.outpaint
        if picture and not inputs.get("mask"):
            canvas.invert = False  # without a mask it would cover everything
        return super().restore(request, inputs, visitor, now) | {"canvas": canvas.model_dump_json()}

    def _canvas(self, visitor: str, picture: Path, mask: Path | None = None) -> Canvas:
        pictures = self._studio.pictures
        file = pictures.add_file(visitor, mask) if mask else None
        return Canvas.showing(pictures.add(visitor, picture), file)

    def _settings(self) -> None:
        fields, advice = self.fields, self._start.request
        assert isinstance(advice, InpaintRequest)
        aims = [("Replace", False), ("Remove", True)]
        fields.add("remove", gr.Radio(aims, value=False, label="What is under the mask"))
        fields.slider("strength", "Strength", advice.strength, step=0.01, info=None)
        self._model_size_and_seed()
        self._steps_and_loras()
        with fold("Mask and seam"):
            fields.slider("grow", "Grow (px)")
            feather = None if self._studio.settings.demo else _PAINTED_FEATHER
            fields.slider("feather", "Feather (px)", feather)
            fields.checkbox("match_colours", "Match colours at the seam")
            fields.checkbox("whole")
            fields.slider("context", "Context")
        self._negative_prompt_and_sampler()

    def _stage(self) -> Results:
        self.form["canvas"] = canvas_widget("inpaint-canvas")
        return Results(self._studio, self.kind, _before, hasCanvas=True)

    def _wire(self) -> None:
        set_aside_on(self.form["canvas"].upload, self.form, "image")
        settings = [self.form[key] for key in _SETTINGS]
        in_browser([widget.change for widget in settings], script("canvas", "shapedBy"), settings)
        inputs = {key: self.form[key] for key in ("canvas", *_BATCH, *_SETTINGS)}
        changes = [widget.change for widget in inputs.values()]
        on(changes, self._overlay, inputs, self.form["canvas"], trigger_mode="always_last")
        strength = self.fields["strength"]

        def advise(values: Form, request: gr.Request) -> float:
            return self._advice(values, request)[strength]

        on([self.fields["remove"].input], advise, self.sizing, strength, trigger_mode="always_last")

    def _overlay(self, values: Form, request: gr.Request) -> Any:
        try:
            answer = self._overlay_answer(values, request)
        except StudioError as error:
            answer = {"error": without_secrets(str(error))}
        return answer_update(values["canvas"], [values[key] for key in _SETTINGS], answer)

    def _overlay_answer(self, values: Form, request: gr.Request) -> dict[str, Any]:
        stack = self._chosen(values, request).stack
        files, masks = ([Path(f.name) for f in files_in(values, key)] for key in _BATCH)
        if masks or masks_among(files):
            return {
                "note": "The batch has its own masks, so this one is not used.",
                "isUnused": True,
            }
        note = "The batch's files take this picture's place, each with this mask." if files else ""
        fields = self.fields.read({key: values[key] for key in _SHAPING})
        answer = overlay_answer(self._studio, visitor_of(request), values["canvas"], fields, stack)
        return answer | {"note": note}

    def _advice(self, values: Form, request: gr.Request) -> Updates:
        return self._as_advised(self._chosen(values, request, remove=values["remove"]))

    def _sizing_keys(self) -> list[str]:
        return [*super()._sizing_keys(), "remove"]

    def _with_files(self, values: Form, visitor: str) -> Form:
        values, canvas = super()._with_files(values, visitor), Canvas.of(values["canvas"])
        image = values.get("image")
        if image is None and canvas.picture:
            image = self._studio.pictures.path(visitor, canvas.picture)
        mask = values["masks"] or None
        if image and not mask and not masks_among(values["files"]):  # or each has its own
            mask = mask_file(self._studio, visitor, canvas)
        own = {"image": image, "mask": mask, "invert": canvas.invert, "outpaint": canvas.outpaint}
        return values | {"of_the_canvas": own}

    def _read(self, values: Form) -> dict[str, Any]:
        return super()._read(values) | values.get("of_the_canvas", {})


def _before(request: InpaintRequest) -> Before:
    return Path(str(request.image)), request.outpaint
