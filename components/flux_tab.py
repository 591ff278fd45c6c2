"""The Flux ControlNet tab."""

from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app import catalog
from app.imaging.metadata import Record
from app.imaging.reading import read_picture
from app.requests import Control, FluxRequest
from app.settings import ASSETS
from components import controls, results
from components.studio import PRIVATE, Form, Studio, explained, is_owner, on, visitor_of

_MAPS = [
    ("Canny edges", "canny"),
    ("Depth", "depth"),
    ("Gray", "gray"),
    ("Blur", "blur"),
    ("Ready-made map", "none"),
]
_MODES = [
    ("Automatic", -1),
    *((f"{i} {name}", i) for i, name in enumerate(catalog.CATALOG["union-pro"].modes)),
]
_CONTROL_FIELDS = (
    "controlnet",
    "preprocess",
    "scale",
    "start",
    "end",
    "mode",
    "canny_low",
    "canny_high",
)
_EXAMPLES = {
    True: (
        ("shapes.png", "yellow shapes on a blue background"),
        ("shapes-2.png", "a pink star on a black background"),
    ),
    False: (
        ("house.png", "a stone cottage in a meadow at sunrise, photograph"),
        ("house.png", "a gingerbread house in the snow"),
    ),
}


class FluxTab:
    kind = "flux"

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self.form: Form = {}
        form, examples = self.form, _EXAMPLES[studio.settings.demo]
        with gr.Row():
            with gr.Column(min_width=300):
                form["image_0"] = self._picture("Picture", "flux-image", 300)
                form |= controls.prompt_box(examples[0][1])
                generate, cancel = results.buttons(self.kind)
                with gr.Row(elem_classes="examples"):
                    tries = [gr.Button(f"Try: {prompt}", size="sm") for _, prompt in examples]
            with gr.Column(min_width=300):
                self.results = results.Results(studio, self.kind)
                self._maps = gr.Gallery(
                    label="Control map",
                    elem_id="flux-maps",
                    elem_classes="result",
                    height=190,
                    columns=2,
                    object_fit="contain",
                    interactive=False,
                    buttons=["download"],
                    visible=False,
                )
        with gr.Row(elem_classes="folds"):
            with gr.Column(min_width=300):
                with gr.Accordion("Control", open=False):
                    self._control(0)
                    form["fit"] = gr.Radio(
                        [("Crop", "crop"), ("Pad", "pad")],
                        value="crop",
                        label="If the picture has another shape",
                    )
                with gr.Accordion("Second control", open=False):
                    form["second"] = gr.Checkbox(label="Use a second control")
                    form["image_1"] = self._picture(
                        "Its picture (empty: the first one)", "flux-image-2", 240
                    )
                    self._control(1)
            with gr.Column(min_width=300):
                with gr.Accordion("Size and sampling", open=False):
                    form |= controls.sampling(studio, self.kind)
                with gr.Accordion("Model and LoRAs", open=False):
                    form |= controls.models(studio, self.kind)
                with gr.Accordion("Batch", open=False):
                    form |= controls.batch(studio, form["prompt"])
        start_on = self.results.bind(cancel, form, self._request)
        start_on(generate.click)
        for button, (file, prompt) in zip(tries, examples, strict=True):
            start_on(
                button.click(
                    self._example(file, prompt), None, [form["image_0"], form["prompt"]], **PRIVATE
                ).success
            )
        self._bind_maps_and_advice()
        sizing = [
            "model",
            "vae",
            "base",
            "size",
            "steps",
            "second",
            "image_0",
            "controlnet_0",
            "controlnet_1",
        ]
        self.sizing = {
            name: form[name] for name in form if name in sizing or name.startswith("lora_")
        }
        self.take_outputs = [form["image_0"]]

    def take(self, path: Path, request: gr.Request) -> dict[Any, Any]:
        """Use a picture as the input."""
        return {self.form["image_0"]: self._studio.files.publish(visitor_of(request), path)}

    def question(self, values: Form) -> controls.Question:
        nets = [
            values["controlnet_0"],
            *[values["controlnet_1"] or values["controlnet_0"]] * values["second"],
        ]
        picture = {"image": values["image_0"]} if values["image_0"] else {}
        steering = [{"controlnet": net, "mode": 0, **picture} for net in nets]
        return controls.question(self.kind, values, controls=steering)

    def restored(self, record: Record) -> Form:
        values = controls.restored_fields(record) | {
            "fit": record["fit"],
            "second": len(record["controls"]) > 1,
        }
        for index, control in enumerate(record["controls"][:2]):
            control = control | {"mode": -1 if control["mode"] is None else control["mode"]}
            values |= {f"{name}_{index}": control[name] for name in _CONTROL_FIELDS}
        return values

    def _picture(self, label: str, elem_id: str, height: int) -> Any:
        image = gr.Image(
            label=label,
            type="filepath",
            sources=["upload", "clipboard"],
            height=height,
            format="png",
            buttons=[],
            elem_id=elem_id,
            elem_classes="result",
        )
        # Gradio would open the file first, and answer a bad one with a bare "Error".
        image.preprocess = lambda payload: Path(payload.path) if payload else None

        def uploaded(path: Path, request: gr.Request) -> Any:
            with explained():
                picture = read_picture(path)
            with Image.open(path) as file:
                if file.format not in ("TIFF", "HEIF"):  # which browsers cannot show
                    return gr.skip()
            return self._studio.files.show(visitor_of(request), picture.image())

        image.upload(uploaded, image, image, **PRIVATE)
        return image

    def _control(self, index: int) -> None:
        studio = self._studio
        scale, end = catalog.default("controlnet", demo=studio.settings.demo).control("canny")
        own = {
            "preprocess": gr.Radio(
                _MAPS, value="canny", label="Control map", elem_id=f"flux-map-{index}"
            ),
            "controlnet": controls.chooser(
                studio, "controlnet", "ControlNet", optional="The first control's" * index
            ),
            "scale": gr.Slider(0, 2, scale, step=0.05, label="Scale"),
        }
        with gr.Row():
            own["start"] = gr.Slider(0, 1, 0, step=0.05, label="Start", min_width=130)
            own["end"] = gr.Slider(0, 1, end, step=0.05, label="End", min_width=130)
        with gr.Row():
            own["canny_low"] = gr.Slider(0, 1000, 100, step=1, label="Canny low", min_width=130)
            own["canny_high"] = gr.Slider(0, 1000, 200, step=1, label="Canny high", min_width=130)
        own["mode"] = gr.Dropdown(
            _MODES, value=-1, label="Mode", info="Only Union-Pro and its like have modes."
        )
        self.form |= {f"{name}_{index}": component for name, component in own.items()}

    def _controls(self, values: Form) -> tuple[Control, ...]:
        chosen = []
        for index in range(2 if values["second"] else 1):
            own = {name: values[f"{name}_{index}"] for name in _CONTROL_FIELDS}
            own |= {
                "controlnet": own["controlnet"] or None,
                "mode": None if own["mode"] == -1 else own["mode"],
            }
            chosen.append(Control(image=values[f"image_{index}"] or values["image_0"], **own))
        return tuple(chosen)

    def _request(self, values: Form) -> FluxRequest:
        return FluxRequest(
            **controls.request_fields(values), controls=self._controls(values), fit=values["fit"]
        )

    def _example(self, file: str, prompt: str) -> Any:
        def fill(request: gr.Request) -> tuple[str, str]:
            return self._studio.files.publish(
                visitor_of(request), ASSETS / "examples" / file
            ), prompt

        return fill

    def _bind_maps_and_advice(self) -> None:
        form = self.form
        watched = [
            "size",
            "fit",
            "second",
            *(f"{n}_{i}" for n in ("image", "preprocess") for i in (0, 1)),
        ]
        triggers = [form[name].change for name in watched]
        triggers += [form[f"canny_{end}_{i}"].release for end in ("low", "high") for i in (0, 1)]
        on(triggers, self._show_maps, form, self._maps, trigger_mode="always_last")
        for index in (0, 1):
            net, kind = form[f"controlnet_{index}"], form[f"preprocess_{index}"]
            outputs = [form[f"scale_{index}"], form[f"end_{index}"]]
            inputs = [net, form["controlnet_0"], kind]
            net.input(_advice_for_net, inputs, [*outputs, kind], **PRIVATE)
            kind.input(_advice_for_map, inputs, outputs, **PRIVATE)
        controls.follow_advice(
            self._studio,
            form,
            self.kind,
            [form["model"].input, form["controlnet_0"].input],
            ("steps", "guidance"),
        )

    def _show_maps(self, values: Form, request: gr.Request) -> Any:
        if not values["image_0"]:
            return gr.update(value=None, visible=False)
        engine, shown = self._studio.engine, []
        work = engine.subject(*self.question(values), is_owner(request)).work
        for control in self._controls(values):
            made = engine.control_maps.make(
                read_picture(control.image),
                control,
                (work.width, work.height),
                values["fit"],
                lambda _: None,
            )
            shown.append(
                (self._studio.files.show(visitor_of(request), made), f"{work.width}x{work.height}")
            )
        return gr.update(value=shown, visible=True)


def _advice_for_map(net: str, first_net: str, preprocess: str) -> tuple[float, float]:
    return catalog.recommended(net or first_net, "controlnet").control(preprocess)


def _advice_for_net(net: str, first_net: str, preprocess: str) -> tuple[float, float, str]:
    entry = catalog.find(net or first_net)
    if entry and len(entry.controls) == 1 and not entry.modes and preprocess != "none":
        preprocess = next(iter(entry.controls))  # it knows one kind of map
    return *_advice_for_map(net, first_net, preprocess), preprocess
