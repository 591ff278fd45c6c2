"""The Draw tab: a picture from text, which controls may steer and an init image may start."""

import contextlib
from collections.abc import Iterator
from html import escape
from pathlib import Path
from types import MappingProxyType
from typing import Any
from urllib.parse import quote

import gradio as gr
from PIL import Image

from shardstudio import pipelines
from shardstudio.checkpoints import catalog
from shardstudio.engine.intake.resolve import Chosen
from shardstudio.errors import StudioError, without_secrets
from shardstudio.families import FAMILIES, titles
from shardstudio.pipelines.drawing import USUAL_STRENGTH, Drawing
from shardstudio.pipelines.picture_work import control_region
from shardstudio.requests.tasks import Control, DrawRequest, EditRequest
from shardstudio_ui.studio import PRIVATE, Form, is_owner, on, visitor_of
from shardstudio_ui.tabs.forecasts import Question, subject_of
from shardstudio_ui.tabs.form import control_fields
from shardstudio_ui.tabs.form.common_settings import VARIANT
from shardstudio_ui.tabs.form.control_fields import MAPS, MODE, RANGE
from shardstudio_ui.tabs.task_tab import Inputs, TaskTab, Updates
from shardstudio_ui.widgets import fold, in_browser
from shardstudio_ui.widgets.fields import Fields
from shardstudio_ui.widgets.pictures import EMPTY, picture_box, picture_in
from shardstudio_ui.widgets.results import Results

_BOXES = _CONTROL, _SECOND_CONTROL, _INIT = "control_0_image", "control_1_image", "init_image"
_SLOTS = dict(zip(_BOXES, ("controls.0.image", "controls.1.image", "init_image"), strict=True))
_PICTURE_NAMES = {_CONTROL: "a control picture", _INIT: "an init image"}
_SHARED_NET = "The first control's"
_FITS = {"crop": "Crop", "pad": "Pad"}
# What a model may lack, beside whole options.
_SECOND, _BOTH, _EDITS = "second control", "init image with a control", "edits"


class DrawTab(TaskTab):
    task = DrawRequest
    title = "Draw"
    boxes = _BOXES
    batch_uses = MappingProxyType({_CONTROL: "Control picture", _INIT: "Init image"})
    examples = MappingProxyType(
        {
            True: {
                "pink shapes on a black background": None,
                "yellow shapes on a blue background": "shapes",
            },
            False: {
                "a stone cottage in a meadow at sunrise, photograph": None,
                "a gingerbread house in the snow": "house",
            },
        }
    )

    def restore(self, request: Any, inputs: Inputs, visitor: str, now: Form) -> Form:
        """A picture that the request did without is cleared, as it would change the result."""
        values = super().restore(request, inputs, visitor, now)
        for fields, control in zip(self._controls, [*request.controls, None, None], strict=False):
            values |= fields.shown(control)
        uses = {_CONTROL: bool(request.controls), _INIT: request.init_image is not None}
        values["restored"] = tuple(key for key, is_used in uses.items() if is_used)
        values["second"] = uses[_SECOND_CONTROL] = len(request.controls) > 1
        values |= {key: EMPTY for key, is_used in uses.items() if not is_used}
        paths = {key: inputs[slot] for key, slot in _SLOTS.items() if slot in inputs}
        values |= {key: self._stored(path, visitor) for key, path in paths.items()}
        if _SECOND_CONTROL in paths and paths[_SECOND_CONTROL] == paths.get(_CONTROL):
            values[_SECOND_CONTROL] = EMPTY  # it used the first control's
        return values

    def _settings(self) -> None:
        fields = self.fields
        self._controls = [Fields(Control, self.form, f"control_{index}_") for index in (0, 1)]
        first, second = self._controls
        self.form["restored"] = gr.State(())  # the picture boxes that restored settings had used
        usual = self._usual_control()
        self._model_size_and_seed()
        with self._while_used("controls"):
            with gr.Row(elem_classes="boxes"):
                first.add("image", picture_box("Control picture", "Optional", "flux-image"))
                self._maps = gr.HTML(elem_id="flux-maps", apply_default_css=False)
                box = picture_box("Init image", "Optional", "flux-init", "init image")
                fields.add("init_image", box)
            with self._while_used(_BOTH, is_used=False):
                text = "This model takes a control picture or an init image, but not both."
                gr.HTML(f'<p class="hint">{text}</p>', elem_id="flux-either")
            control_fields.map_and_scale(first, usual)
            fields.slider(
                "strength", "Strength", USUAL_STRENGTH, step=0.01, elem_id="flux-strength"
            )
        with self._while_used("controls", is_used=False):
            with self._while_used(_EDITS):
                text = (
                    "This model draws from text alone here. To give it pictures, use the Edit tab."
                )
                gr.HTML(f'<p class="hint">{text}</p>', elem_id="flux-text-only")
            with self._while_used(_EDITS, is_used=False):
                gr.HTML('<p class="hint">This model draws from text alone.</p>')
        self._steps_and_loras()
        self._negative_prompt_and_sampler()
        with self._while_used("controls"):
            with fold("Control"):
                self._control(first, usual)
                fields.choice("fit", gr.Radio, "If a picture has another shape", _FITS)
            with self._while_used(_SECOND), fold("Second control"):
                self.form["second"] = gr.Checkbox(label="Use a second control")
                hint = "Without one, it uses the first control's"
                second.add("image", picture_box("Its picture", hint, "flux-image-2"))
                control_fields.map_and_scale(second, usual)
                self._control(second, usual, blank=_SHARED_NET)

    def _unused(self, chosen: Chosen) -> tuple[str, ...]:
        pipeline, stack = chosen.pipeline, chosen.stack
        uses = {_EDITS: stack.kind in pipelines.kinds_of(EditRequest.kind)}
        if isinstance(pipeline, Drawing):
            uses[_SECOND] = pipeline.takes_second_control
            uses[RANGE] = pipeline.takes_control_range
            uses[_BOTH] = pipeline.takes_init_with_control
            uses[MODE] = bool(stack.family.control_modes)
        return *super()._unused(chosen), *(name for name, is_used in uses.items() if not is_used)

    def _usual_control(self) -> Control:
        family, demo = self._start.stack.family.name, self._studio.settings.demo
        net = catalog.default("controlnet", family=family, demo=demo)
        scale, end = net.control(net.usual_map)
        preprocess: Any = net.usual_map
        return Control(image=Image.new("RGB", (1, 1)), preprocess=preprocess, scale=scale, end=end)

    def _stage(self) -> Results:
        hint = "Type a prompt and press Generate. A control picture steers the outlines."
        return Results(self._studio, self.kind, hint=hint)

    def _control(self, fields: Fields, usual: Control, **blank: str) -> None:
        fields.model(
            "controlnet", self._studio, "controlnet", "ControlNet", family=self._family, **blank
        )
        control_fields.details(fields, usual, self._family, self._while_used)

    def _wire(self) -> None:
        form = self.form
        in_browser([form[_SECOND_CONTROL].upload], "() => true", None, form["second"])
        in_browser([form[_SECOND_CONTROL].clear], "() => false", None, form["second"])
        for control in self._controls:
            net, kind = control["controlnet"], control["preprocess"]
            inputs = [net, self._controls[0]["controlnet"], kind, self._family]
            outputs = [control["scale"], control["end"]]
            control.picked("controlnet")(_advice_for_net, inputs, [*outputs, kind], **PRIVATE)
            control.picked("preprocess")(_advice_for_map, inputs, outputs, **PRIVATE)
        self._advise_on(self._controls[0].picked("controlnet"))
        names = "controlnet", "preprocess", "scale", "end", "mode"
        own = {c.key(name): c[name] for c in self._controls for name in names}
        # Restoring a picture that had no control puts the page's first net back.
        triggers = [self._family.change, self._controls[0]["controlnet"].change]
        with_model = own | {name: form[name] for name in ("model", "base", VARIANT)}
        outputs = list(own.values())
        on(triggers, self._nets_of_the_family, with_model, outputs, trigger_mode="always_last")

        watched = {key: form[key] for key in ("unused", "restored", "second", *_BOXES)}
        changes = [widget.change for widget in watched.values()]
        outputs = [self._bar.notice, form["restored"]]
        on(changes, _picture_notice, watched, outputs, trigger_mode="always_last")

        names = "controlnet", "preprocess", "mode", "canny_low", "canny_high"
        keys = [control.key(name) for control in self._controls for name in names]
        keys += ["unused", "model", "size", "fit", "second", "files", *_BOXES]
        mapped = self.sizing | {key: form[key] for key in keys}
        changes = [form[key].change for key in keys]
        on(changes, self._maps_html, mapped, self._maps, trigger_mode="always_last")

    def _nets_of_the_family(self, values: Form, request: gr.Request) -> Any:
        """Another family's ControlNet gives way to this one's usual net, with its values."""
        try:  # by the model itself, as the family's state may not have followed it yet
            chosen = self._chosen(values, request)
        except StudioError:
            return gr.skip()
        if "controls" not in chosen.pipeline.options:
            return gr.skip()
        family, owner = chosen.stack.family.name, is_owner(request)
        choices = self._studio.choices("controlnet", owner, family)
        updates: Updates = {}
        usual = choices[0][1] if choices else ""
        for control, blank in zip(self._controls, ([], [(_SHARED_NET, "")]), strict=True):
            net = values[control.key("controlnet")] or values[self._controls[0].key("controlnet")]
            listed: dict[str, Any] = {"choices": blank + choices}
            modes: dict[str, Any] = {"choices": control_fields.modes_of(family)}
            if not (net and self._suits(net, family, owner)):
                scale, end = _advice_for_map(usual, "", values[control.key("preprocess")], family)
                updates |= {control["scale"]: scale, control["end"]: end}
                listed["value"], modes["value"] = "" if blank else usual, ""
            updates[control["controlnet"]] = gr.update(**listed)
            updates[control["mode"]] = gr.update(**modes)
        return updates

    def _read(self, values: Form) -> dict[str, Any]:
        first, second = (control.read(values) for control in self._controls)
        shared = {name: first[name] for name in ("image", "controlnet") if name in first}
        controls = [first, shared | second] if _has_second(values) else [first]
        if RANGE in values["unused"]:
            controls = [control | {"start": 0.0, "end": 1.0} for control in controls]
        fields = super()._read(values) | {"controls": [c for c in controls if "image" in c]}
        return fields if "init_image" in fields else fields | {"strength": None}

    def _sizing_keys(self) -> list[str]:
        # A depth map needs a model of its own, and a ready-made one may need a mode.
        names = "controlnet", "scale", "preprocess", "mode"
        own = [control.key(name) for control in self._controls for name in names]
        return [*super()._sizing_keys(), *own, "second", "strength"]

    def _advice(self, values: Form, request: gr.Request) -> Updates:
        """A ControlNet has its own number of steps."""
        chosen, net = self._chosen(values, request), values[self._controls[0].key("controlnet")]
        suits = net and self._suits(net, chosen.stack.family.name, is_owner(request))
        if suits and "controls" in chosen.pipeline.options:
            with contextlib.suppress(StudioError):  # the forecast says so, once the net is used
                chosen = self._chosen(values, request, controls=[{"controlnet": net}])
        return self._as_advised(chosen)

    def _maps_html(self, values: Form, request: gr.Request) -> str:
        # A batch's files have no one map, and a wrong LoRA is no reason to show none.
        values = values | {"files": "[]", "loras": "[]", "prompt": ""}
        try:
            return "".join(self._maps_of(values, request))
        except StudioError as error:
            return f'<p class="hint">No control map. {escape(without_secrets(str(error)))}</p>'

    def _maps_of(self, values: Form, request: gr.Request) -> Iterator[str]:
        studio, visitor = self._studio, visitor_of(request)
        asked = DrawRequest(**self._request_fields(self._with_files(values, visitor)))
        if not asked.controls:
            return
        question = Question(self.kind, self.sizing_fields({k: values[k] for k in self.sizing}))
        size = subject_of(studio, question, is_owner(request)).inputs.size
        for control in asked.controls:
            picture = Path(str(control.image))
            region = studio.engine.pool.read(control_region, picture, control, size, asked.fit)
            made = studio.engine.control_maps.of_region(region, control, size)
            source = f"gradio_api/file={quote(studio.files.show(visitor, made))}"
            title = f"Control map: {MAPS[control.preprocess or 'none']}, {size[0]}x{size[1]}"
            yield (
                f'<button type="button" data-large="{source}" title="{title}">'
                f'<img alt="{title}" src="{source}"></button>'
            )


def _has_second(values: Form) -> bool:
    return values["second"] and _SECOND not in values["unused"]


def _picture_notice(values: Form, request: gr.Request) -> tuple[str, Any]:
    """Every picture is optional, so Generate cannot refuse one that is missing or unused."""
    given = {key for key in _BOXES if picture_in(values[key])}
    missing = tuple(key for key in values["restored"] if key not in given)
    text = ""
    if "controls" in values["unused"]:
        if given & {_CONTROL, _INIT}:
            steered = tuple(family for family in FAMILIES if family.controlnets)
            text = f"Your picture is not used. To use it, choose a model of {titles(steered)}."
    elif _BOTH in values["unused"] and {_CONTROL, _INIT} <= given:
        text = "This model cannot use both pictures. Remove the control picture or the init image."
    elif missing:
        names = " and ".join(_PICTURE_NAMES[key] for key in missing)
        text = f"The restored settings were used with {names}. Add what is missing to match them."
    elif values["second"] and not _has_second(values):
        text = "This model takes one control, so the second is not used."
    elif values["second"] and _SECOND_CONTROL in given:
        text = "The second control uses its own picture, under Second control."
    elif values["second"] and _CONTROL not in given:
        text = "The second control has no picture, so it is not used."
    elif values["second"]:
        text = "The second control is on, and uses the first control's picture."
    shown = f'<p class="notice">{text}</p>' if text else ""
    return shown, gr.skip() if missing == values["restored"] else missing


def _advice_for_map(
    net: str, first_net: str, preprocess: str, family: str | None
) -> tuple[float, float]:
    return catalog.recommended(net or first_net, "controlnet", family).control(preprocess)


def _advice_for_net(
    net: str, first_net: str, preprocess: str, family: str | None
) -> tuple[float, float, str]:
    entry = catalog.find(net or first_net)
    if entry and not entry.is_union and preprocess != "none":
        preprocess = entry.usual_map
    return *_advice_for_map(net, first_net, preprocess, family), preprocess
