"""The inpainting tab. People paint on a screen-sized copy; the job gets the original."""

import functools
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import gradio as gr

from app import emphasis
from app.batches.sources import Many, masks_among
from app.options import PictureSource
from app.requests import InpaintRequest
from app.settings import ASSETS
from components import batch_fold, mask_editor
from components.results import Before, Results
from components.studio import PRIVATE, Form, explained, visitor_of
from components.task_tab import TaskTab, Updates

# With and without the demo models: each prompt, and the name of its picture and mask.
_EXAMPLES = {
    True: {"a red circle": "scene", "yellow": "scene"},
    False: {"a hot air balloon": "house", "a storm cloud": "house"},
}
_PAINTED_FEATHER = 8  # a brush leaves a hard edge; the demo's pictures are too small for it


class InpaintTab(TaskTab):
    task = InpaintRequest
    title = "SDXL inpainting"
    advised = (*TaskTab.advised, "strength")
    batch_uses = MappingProxyType({"image": "Picture"})

    @property
    def inputs(self) -> list[Any]:
        masks = self.form["mask_file"], self.form["given_mask"]
        return [self.fields["image"], self._editor.canvas, *masks]

    def _shown(self, request: InpaintRequest) -> Form:
        """Emphasis stays on where it would make no difference to the picture."""
        is_plain = all(emphasis.literal(text) == text for text in request.texts)
        return super()._shown(request) | {"emphasis": request.emphasis or is_plain}

    def _lay_out(self) -> None:
        self._examples = _EXAMPLES[self._studio.settings.demo]
        self.fields.add("image", gr.State(None))
        self.form["given_mask"] = gr.State(None)
        with gr.Row():
            with gr.Column(min_width=300):
                self._upload = gr.File(
                    label="Picture",
                    show_label=False,
                    height=64,
                    elem_id="inpaint-image",
                    elem_classes="drop",
                )
                self._editor = mask_editor.MaskEditor()
                self.form["strokes"] = self._editor.strokes
                self._prompt("Prompt", next(iter(self._examples)))
                self._buttons(list(self._examples))
            with gr.Column(min_width=300):
                self.results = Results(self._studio, self.kind, _before)
        with gr.Row(elem_classes="folds"):
            with gr.Column(min_width=300):
                self._mask_fold()
                with gr.Accordion("Outpaint", open=False), gr.Row():
                    self.fields.numbers("outpaint", "{} (px)")
            with gr.Column(min_width=300):
                self._sampling_fold()
                self._model_fold()
                self._batch_fold()

    def _mask_fold(self) -> None:
        fields = self.fields
        with gr.Accordion("Mask", open=False):
            self.form["mask_file"] = gr.File(
                label="A mask file, instead of painting",
                height=110,
                elem_id="inpaint-mask",
                elem_classes="drop",
            )
            fields.checkbox("invert", "Invert the mask")
            fields.slider("grow", "Grow (px)")
            feather = None if self._studio.settings.demo else _PAINTED_FEATHER
            fields.slider("feather", "Feather (px)", feather)
            fields.checkbox("whole")
            fields.slider("context", "Context")

    def _sampling_fold(self) -> None:
        fields, advice = self.fields, self._start.request
        assert isinstance(advice, InpaintRequest)
        with gr.Accordion("Size and sampling", open=False):
            fields.slider("strength", "Strength", advice.strength, step=0.01)
            self._sampling()
            with self._while_used("negative_prompt"):
                fields.text("negative_prompt", "Negative prompt")
            with self._while_used("emphasis"):
                info = "Reads (word:1.3), (word), [word] and BREAK, as Forge and ComfyUI do."
                fields.checkbox("emphasis", "Emphasis", value=True, info=info)
            with self._while_used("sampler"):
                fields.choice("sampler", gr.Dropdown, "Sampler", {})

    def _wire(self) -> None:
        upload, editor = self._upload, self._editor
        upload.upload(self._uploaded, upload, [*self.inputs, upload], **PRIVATE)
        states = [self.fields["image"], self.form["given_mask"]]
        editor.canvas.clear(lambda: (None, None), None, states, **PRIVATE)
        self._start_on(editor.read_on(self._generate.click).success)
        for button, (prompt, name) in zip(self._tries, self._examples.items(), strict=True):
            picture, mask = (ASSETS / "examples" / f"{name}{end}.png" for end in ("", "-mask"))
            filled = self._try(button, prompt, functools.partial(self._taken, picture, mask=mask))
            # The editor may not have drawn the mask yet when the job starts.
            self._start_on(filled, mask_file=mask, **batch_fold.NO_BATCH)

    def _taken(self, path: Path, request: gr.Request, mask: Path | None = None) -> Updates:
        """With a mask already painted, if one is given."""
        editor, given = mask_editor.showing(self._studio, visitor_of(request), path, mask)
        return dict(zip(self.inputs, (path, editor, None, given), strict=True))

    def _with_inputs(self, inputs: Mapping[str, Path], caller: gr.Request) -> Updates:
        return self._taken(inputs["image"], caller, inputs.get("mask")) if "image" in inputs else {}

    def _uploaded(self, path: str, request: gr.Request) -> Updates:
        with explained():
            return self._taken(Path(path), request) | {self._upload: None}

    def _read(self, values: Form) -> dict[str, Any]:
        mask = self._mask(values)
        return super()._read(values) | ({"mask": mask} if mask else {})

    def _mask(self, values: Form) -> Many | PictureSource | None:
        if masks := values.get("masks"):
            return Many(masks)
        if masks_among(values.get("files", ())):
            return None  # each picture has its own
        if file := values.get("mask_file"):
            return Path(file)
        layers, given = values.get("strokes") or [], values.get("given_mask")
        painted = mask_editor.painted(self._studio, layers)
        # With no layer, the editor has not drawn the mask yet.
        return given.path if given and (not layers or given.is_untouched(painted)) else painted


def _before(request: InpaintRequest) -> Before:
    return Path(str(request.image)), request.outpaint[:2]
