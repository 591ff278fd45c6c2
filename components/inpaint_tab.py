"""The inpainting tab. People paint on a screen-sized copy; the job gets the original."""

import functools
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app import emphasis
from app.imaging.control import Size
from app.imaging.reading import read_picture
from app.requests import InpaintRequest
from app.settings import ASSETS
from components import mask_editor
from components.results import Results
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

    @property
    def inputs(self) -> list[Any]:
        return [self.fields["image"], self._editor.canvas, self.form["mask_file"]]

    def _shown(self, request: InpaintRequest) -> Form:
        """Emphasis stays on where it would make no difference to the picture."""
        is_plain = all(emphasis.literal(text) == text for text in request.texts)
        return super()._shown(request) | {"emphasis": request.emphasis or is_plain}

    def _lay_out(self) -> None:
        self._examples = _EXAMPLES[self._studio.settings.demo]
        self.fields.add("image", gr.State(None))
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
                self.results = Results(self._studio, self.kind)
                self.results.compare_with(_before)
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
        editor.canvas.clear(lambda: None, None, self.fields["image"], **PRIVATE)
        self._start_on(editor.read_on(self._generate.click).success)
        for button, (prompt, name) in zip(self._tries, self._examples.items(), strict=True):
            picture, mask = (ASSETS / "examples" / f"{name}{end}.png" for end in ("", "-mask"))
            filled = self._try(button, prompt, functools.partial(self._taken, picture, mask=mask))
            # The editor may not have drawn the mask yet when the job starts.
            self._start_on(filled, mask_file=mask)

    def _taken(self, path: Path, request: gr.Request, mask: Path | None = None) -> Updates:
        """With a mask already painted, if one is given."""
        editor = mask_editor.showing(self._studio.files, visitor_of(request), path, mask)
        return dict(zip(self.inputs, (path, editor, None), strict=True))

    def _uploaded(self, path: str, request: gr.Request) -> Updates:
        with explained():
            return self._taken(Path(path), request) | {self._upload: None}

    def _read(self, values: Form) -> dict[str, Any]:
        file = values.get("mask_file")
        mask = Path(file) if file else mask_editor.painted(values.get("strokes") or [])
        return super()._read(values) | ({"mask": mask} if mask else {})


def _before(request: InpaintRequest, size: Size) -> Image.Image:
    before = Image.new("RGB", size, "gray")  # outpainting makes the result larger
    before.paste(read_picture(request.image).flattened(), request.outpaint[:2])
    return before
