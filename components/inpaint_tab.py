"""The SDXL inpainting tab. People paint on a screen-sized copy; the job gets the original."""

from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app import catalog
from app.imaging.metadata import Record
from app.imaging.reading import read_picture
from app.requests import SIDES, InpaintRequest
from app.settings import ASSETS
from components import controls, mask_editor, results
from components.studio import PRIVATE, Form, Studio, explained, visitor_of

INPAINT_OPTIONS = (
    "negative_prompt",
    "strength",
    "sampler",
    "invert",
    "grow",
    "feather",
    "whole",
    "context",
)
SAMPLERS = InpaintRequest.options()["sampler"].choices
_EXAMPLES = {
    True: (("scene", "a red circle"), ("scene", "yellow")),
    False: (("house", "a hot air balloon"), ("house", "a storm cloud")),
}


class InpaintTab:
    kind = "inpaint"

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self.form: Form = {"original": gr.State(None)}
        form, examples = self.form, _EXAMPLES[studio.settings.demo]
        with gr.Row():
            with gr.Column(min_width=300):
                upload = gr.File(
                    label="Picture",
                    show_label=False,
                    height=64,
                    elem_id="inpaint-image",
                    elem_classes="drop",
                )
                editor = mask_editor.MaskEditor()
                form["strokes"] = editor.strokes
                form |= controls.prompt_box(examples[0][1])
                generate, cancel = results.buttons(self.kind)
                with gr.Row(elem_classes="examples"):
                    tries = [gr.Button(f"Try: {prompt}", size="sm") for _, prompt in examples]
            with gr.Column(min_width=300):
                self.results = results.Results(studio, self.kind)
                slider = gr.ImageSlider(
                    label="Before and after",
                    interactive=False,
                    visible=False,
                    format="png",
                    max_height=420,
                    elem_id="inpaint-compare",
                    buttons=["fullscreen"],
                )
        with gr.Row(elem_classes="folds"):
            with gr.Column(min_width=300):
                self._mask_folds()
            with gr.Column(min_width=300):
                self._sampling_folds()
        self.take_outputs = [form["original"], editor.canvas, form["mask_file"]]
        upload.upload(self._uploaded, upload, [*self.take_outputs, upload], **PRIVATE)
        self._upload = upload
        editor.canvas.clear(lambda: None, None, form["original"], **PRIVATE)
        start_on = self.results.bind(cancel, form, self._request)
        start_on(editor.read_on(generate.click).success)
        for button, (name, prompt) in zip(tries, examples, strict=True):
            filled = button.click(
                self._example(name, prompt), None, [*self.take_outputs, form["prompt"]], **PRIVATE
            )
            # The editor may not have drawn the mask yet when the job starts.
            start_on(filled.success, mask_file=ASSETS / "examples" / f"{name}-mask.png")
        self.results.chosen.change(
            self._compare, [self.results.request, self.results.chosen], slider, **PRIVATE
        )
        controls.follow_advice(
            studio, form, self.kind, [form["model"].input], ("steps", "guidance", "strength")
        )
        self.sizing = {
            name: form[name]
            for name in form
            if name in ("model", "vae", "base", "size", "steps") or name.startswith("lora_")
        }

    def take(self, path: Path, request: gr.Request, mask: Path | None = None) -> dict[Any, Any]:
        """Use a picture as the input, with a mask already painted if one is given."""
        editor = mask_editor.showing(self._studio.files, visitor_of(request), path, mask)
        return dict(zip(self.take_outputs, (path, editor, None), strict=True))

    def question(self, values: Form) -> controls.Question:
        return controls.question(self.kind, values)

    def restored(self, record: Record) -> Form:
        values = controls.restored_fields(record) | {name: record[name] for name in INPAINT_OPTIONS}
        return values | {
            f"outpaint_{side}": n for side, n in zip(SIDES, record["outpaint"], strict=True)
        }

    def _mask_folds(self) -> None:
        form = self.form
        with gr.Accordion("Mask", open=False):
            form["mask_file"] = gr.File(
                label="A mask file, instead of painting",
                height=110,
                elem_id="inpaint-mask",
                elem_classes="drop",
            )
            form["invert"] = gr.Checkbox(label="Invert the mask")
            with gr.Row():
                form["grow"] = gr.Slider(0, 1024, 0, step=1, label="Grow (px)", min_width=130)
                form["feather"] = gr.Slider(
                    0,
                    1024,
                    0 if self._studio.settings.demo else 8,
                    step=1,
                    label="Feather (px)",
                    min_width=130,
                )
            form["whole"] = gr.Checkbox(label="Work on the whole picture, not on the masked region")
            form["context"] = gr.Slider(
                0,
                4,
                0.25,
                step=0.05,
                label="Context",
                info="Round the mask, as a share of its size.",
            )
        with gr.Accordion("Outpaint", open=False), gr.Row():
            for side in SIDES:
                form[f"outpaint_{side}"] = gr.Number(
                    0, label=f"{side.title()} (px)", precision=0, min_width=100
                )

    def _sampling_folds(self) -> None:
        form, studio = self.form, self._studio
        with gr.Accordion("Size and sampling", open=False):
            form["negative_prompt"] = gr.Textbox("", label="Negative prompt")
            strength = catalog.default("sdxl", demo=studio.settings.demo).strength
            form["strength"] = gr.Slider(0.01, 1, strength, step=0.01, label="Strength")
            form["sampler"] = gr.Dropdown(list(SAMPLERS), value="default", label="Sampler")
            form |= controls.sampling(studio, self.kind)
        with gr.Accordion("Model and LoRAs", open=False):
            form |= controls.models(studio, self.kind)
        with gr.Accordion("Batch", open=False):
            form |= controls.batch(studio, form["prompt"])

    def _uploaded(self, path: str, request: gr.Request) -> dict[Any, Any]:
        with explained():
            return self.take(Path(path), request) | {self._upload: None}

    def _example(self, name: str, prompt: str) -> Any:
        def fill(request: gr.Request) -> dict[Any, Any]:
            folder = ASSETS / "examples"
            return self.take(folder / f"{name}.png", request, folder / f"{name}-mask.png") | {
                self.form["prompt"]: prompt
            }

        return fill

    def _request(self, values: Form) -> InpaintRequest:
        outpaint: Any = tuple(values[f"outpaint_{side}"] or 0 for side in SIDES)
        mask_file = values["mask_file"]
        return InpaintRequest(
            **controls.request_fields(values),
            **{name: values[name] for name in INPAINT_OPTIONS},
            image=values["original"],
            mask=Path(mask_file) if mask_file else mask_editor.painted(values["strokes"] or []),
            outpaint=outpaint,
        )

    def _compare(
        self, made_by: InpaintRequest | None, after: Path | None, request: gr.Request
    ) -> Any:
        if not (made_by and after):
            return gr.skip()
        with explained():
            result = read_picture(after).flattened()
            before = Image.new("RGB", result.size, "gray")  # outpainting makes the result larger
            before.paste(read_picture(made_by.image).flattened(), made_by.outpaint[:2])
        pair = [
            self._studio.files.show(visitor_of(request), controls.for_screen(i, 2048))
            for i in (before, result)
        ]
        return gr.update(value=tuple(pair), visible=True)
