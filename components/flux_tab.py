"""The Flux tab: a picture from text, which controls may steer and an init image may start."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import gradio as gr
from PIL import Image

from app import catalog
from app.errors import BadInput
from app.pipelines.picture_work import control_region
from app.requests import Control, FluxRequest
from components.fields import Fields
from components.forecasts import question_of, subject_of
from components.pictures import picture_box
from components.results import Results
from components.studio import PRIVATE, Form, is_owner, on, visitor_of
from components.task_tab import TaskTab, Updates

_MAPS = {
    "canny": "Canny edges",
    "depth": "Depth",
    "gray": "Gray",
    "blur": "Blur",
    "none": "Ready-made map",
}
_BOXES = _CONTROL, _SECOND_CONTROL, _INIT = "control_0_image", "control_1_image", "init_image"
_PICTURE_NAMES = {_CONTROL: "a control picture", _INIT: "an init image"}
_FITS = {"crop": "Crop", "pad": "Pad"}
_MODES = [(f"{i} {name}", i) for i, name in enumerate(catalog.CATALOG["union-pro"].modes)]
# With and without the demo models: each prompt, and its control picture.
_EXAMPLES: dict[bool, dict[str, str | None]] = {
    True: {
        "pink shapes on a black background": None,
        "yellow shapes on a blue background": "shapes.png",
    },
    False: {
        "a stone cottage in a meadow at sunrise, photograph": None,
        "a gingerbread house in the snow": "house.png",
    },
}


class FluxTab(TaskTab):
    task = FluxRequest
    title = "Flux ControlNet"
    batch_uses = MappingProxyType({_CONTROL: "Control picture", _INIT: "Init image"})

    @property
    def inputs(self) -> list[Any]:
        return [*(control["image"] for control in self._controls), self.fields["init_image"]]

    def _lay_out(self) -> None:
        studio, fields = self._studio, self.fields
        self._examples = _EXAMPLES[studio.settings.demo]
        self._controls = [Fields(Control, self.form, f"control_{index}_") for index in (0, 1)]
        first, second = self._controls
        self.form["restored"] = gr.State(())  # the picture boxes that restored settings had used
        # The recommended values for a control and an init image.
        usual: Any = studio.engine.recommended(
            self.kind, {"controls": [{}], "init_image": Image.new("RGB", (1, 1))}, owner=True
        ).request
        with gr.Row():
            with gr.Column(min_width=300):
                self._prompt("Prompt", next(iter(self._examples)))
                with self._while_used("controls"):
                    self._pictures(usual.strength)
                with self._while_used("controls", is_used=False):
                    gr.HTML(
                        '<p class="hint">This model draws from text alone here. To give it '
                        "pictures, use the Edit tab.</p>",
                        elem_id="flux-text-only",
                    )
                self._notice = gr.HTML(elem_id="flux-pictures-notice", visible=False)
                self._buttons(list(self._examples))
            with gr.Column(min_width=300):
                self.results = Results(studio, self.kind)
                with self._while_used("controls"):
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
            with gr.Column(min_width=300), self._while_used("controls"):
                with gr.Accordion("Control", open=False):
                    self._control(first, usual.controls[0])
                with gr.Accordion("Second control", open=False):
                    self.form["second"] = gr.Checkbox(label="Use a second control")
                    hint = "Optional. Without one, it uses the first control's."
                    second.add(
                        "image", picture_box(studio, "Its picture", hint, "flux-image-2", 200)
                    )
                    self._control(second, usual.controls[0], blank="The first control's")
            with gr.Column(min_width=300):
                with gr.Accordion("Size and sampling", open=False):
                    self._sampling()
                    with self._while_used("fit"):
                        fields.choice("fit", gr.Radio, "If a picture has another shape", _FITS)
                self._model_fold()
                self._batch_fold()

    def _pictures(self, strength: float) -> None:
        box = functools.partial(picture_box, self._studio, height=220)
        with gr.Row():
            hint = "Optional. Flux follows its outlines."
            self._controls[0].add("image", box("Control picture", hint, "flux-image"))
            hint = "Optional. Flux redraws it, in part or whole."
            self.fields.add("init_image", box("Init image", hint, "flux-init"))
        with gr.Column(visible=False) as self._strength:
            self.fields.slider("strength", "Strength", strength, step=0.01)

    def _control(self, fields: Fields, usual: Control, **blank: str) -> None:
        fields.choice("preprocess", gr.Radio, "Control map", _MAPS, value=usual.preprocess)
        fields.model("controlnet", self._studio, "controlnet", "ControlNet", **blank)
        fields.slider("scale", "Scale", usual.scale)
        fields.slider("start", "Start")
        fields.slider("end", "End", usual.end)
        fields.slider("canny_low", "Canny low")
        fields.slider("canny_high", "Canny high")
        mode = gr.Dropdown(
            [("Automatic", ""), *_MODES],
            value="",
            label="Mode",
            info="Only Union-Pro and its like have modes.",
            allow_custom_value=True,
        )
        fields.add("mode", mode)

    def _wire(self) -> None:
        self._start_on(self._generate.click)
        for button, (prompt, file) in zip(self._tries, self._examples.items(), strict=True):
            self._try_picture(button, prompt, file)
        self.form[_SECOND_CONTROL].upload(lambda: True, None, self.form["second"], **PRIVATE)
        start = self.fields["init_image"]
        on(
            [start.change, self.filled.change],
            lambda values, _: gr.update(visible=values["start"] is not None),
            {"start": start},
            self._strength,
            trigger_mode="always_last",
        )
        triggers = [self.form[key].change for key in ("unused", "size", "fit", "second")]
        triggers += [self.filled.change, self.form["model"].change, start.change]
        for control in self._controls:
            triggers += [control["image"].change, control["preprocess"].change]
            triggers += [control["canny_low"].release, control["canny_high"].release]
            net, kind = control["controlnet"], control["preprocess"]
            inputs = [net, self._controls[0]["controlnet"], kind]
            outputs = [control["scale"], control["end"]]
            control.picked("controlnet")(_advice_for_net, inputs, [*outputs, kind], **PRIVATE)
            kind.input(_advice_for_map, inputs, outputs, **PRIVATE)
        self._advise_on(self._controls[0].picked("controlnet"))
        keys = ("unused", "restored", "second", *_BOXES)
        watched = {key: self.form[key] for key in keys}
        changes = [self.filled.change, *(widget.change for widget in watched.values())]
        outputs = [self._notice, self.form["restored"]]
        on(changes, _picture_notice, watched, outputs, trigger_mode="always_last")
        on(triggers, self._show_maps, self.form, self._maps, trigger_mode="always_last")

    def _taken(self, path: Path, request: gr.Request) -> Updates:
        return {self._controls[0]["image"]: self._published(path, request)}

    def _with_inputs(self, inputs: Mapping[str, Path], caller: gr.Request) -> Updates:
        slots = "controls.0.image", "controls.1.image", "init_image"
        paths = {
            key: inputs[slot] for key, slot in zip(_BOXES, slots, strict=True) if slot in inputs
        }
        updates: Updates = {
            self.form[key]: self._published(path, caller) for key, path in paths.items()
        }
        if _SECOND_CONTROL in paths and paths[_SECOND_CONTROL] == paths.get(_CONTROL):
            updates[self.form[_SECOND_CONTROL]] = None  # it used the first control's
        return updates

    def _read(self, values: Form) -> dict[str, Any]:
        first, second = (control.read(values) for control in self._controls)
        shared = {name: first[name] for name in ("image", "controlnet") if name in first}
        controls = [first, shared | second] if values["second"] else [first]
        fields = super()._read(values) | {"controls": [c for c in controls if "image" in c]}
        return fields if "init_image" in fields else fields | {"strength": None}

    def _shown(self, request: FluxRequest) -> Form:
        """A picture that the request did without is cleared, as it would change the result."""
        values = super()._shown(request) | {"second": len(request.controls) > 1}
        for fields, control in zip(self._controls, [*request.controls, None, None], strict=False):
            values |= fields.shown(control)
        uses = {_CONTROL: bool(request.controls), _INIT: request.init_image is not None}
        values |= {key: None for key, is_used in uses.items() if not is_used}
        return values | {"restored": tuple(key for key, is_used in uses.items() if is_used)}

    def _sizing_keys(self) -> list[str]:
        own = [c.key(name) for c in self._controls for name in ("image", "controlnet", "scale")]
        return [*super()._sizing_keys(), *own, "second", "init_image", "strength"]

    def _advice(self, values: Form, request: gr.Request) -> Updates:
        """A ControlNet has its own number of steps."""
        chosen, net = (
            self._chosen(values, request),
            self._controls[0].read(values).get("controlnet"),
        )
        if net and "controls" not in chosen.pipeline.unused_options:
            chosen = self._chosen(values, request, controls=[{"controlnet": net}])
        return self._as_advised(chosen)

    def _show_maps(self, values: Form, request: gr.Request) -> Any:
        try:
            shown = list(self._maps_of(values, request))
        except BadInput:  # the forecast says what is wrong, or else Generate does
            shown = []
        return gr.update(value=shown or None, visible=bool(shown))

    def _maps_of(self, values: Form, request: gr.Request) -> Iterator[tuple[str, str]]:
        studio, asked = self._studio, FluxRequest(**self.request_fields(values))
        if not asked.controls:
            return
        question = question_of(
            studio, self, {key: values[key] for key in self.sizing} | {"prompt": ""}
        )
        width, height = size = subject_of(studio, question, is_owner(request)).inputs.size
        for control in asked.controls:
            picture = Path(str(control.image))
            region = studio.engine.pool.read(control_region, picture, control, size, asked.fit)
            made = studio.engine.control_maps.of_region(region, control, size)
            yield studio.files.show(visitor_of(request), made), f"{width}x{height}"


def _picture_notice(values: Form, request: gr.Request) -> tuple[Any, tuple[str, ...]]:
    """Every picture is optional, so Generate cannot refuse one that is missing or unused."""
    missing = tuple(key for key in values["restored"] if values[key] is None)
    if "controls" in values["unused"]:
        is_hidden = values[_CONTROL] or values[_INIT]
        text = is_hidden and "Your picture is not used. To use it, choose a FLUX.1 model."
    elif missing:
        names = " and ".join(_PICTURE_NAMES[key] for key in missing)
        text = f"The restored settings were used with {names}. Add what is missing to match them."
    elif values["second"] and not (values[_CONTROL] or values[_SECOND_CONTROL]):
        text = "The second control has no picture, so it is not used."
    else:
        has_own = values["second"] and values[_SECOND_CONTROL]
        text = has_own and "The second control uses its own picture, under Second control."
    shown = gr.update(value=f'<p class="notice">{text or ""}</p>', visible=bool(text))
    return shown, gr.skip() if missing == values["restored"] else missing


def _advice_for_map(net: str, first_net: str, preprocess: str) -> tuple[float, float]:
    return catalog.recommended(net or first_net, "controlnet").control(preprocess)


def _advice_for_net(net: str, first_net: str, preprocess: str) -> tuple[float, float, str]:
    entry = catalog.find(net or first_net)
    if entry and len(entry.controls) == 1 and not entry.modes and preprocess != "none":
        preprocess = next(iter(entry.controls))  # it knows one kind of map
    return *_advice_for_map(net, first_net, preprocess), preprocess
