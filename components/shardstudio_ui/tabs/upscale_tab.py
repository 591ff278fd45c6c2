"""The Upscale tab: a picture, how much to enlarge it, and how much of it to redraw."""

from html import escape
from pathlib import Path
from types import MappingProxyType
from typing import Any

import gradio as gr
from PIL import Image

from shardstudio.engine import OWNER
from shardstudio.engine.wording import counted
from shardstudio.errors import StudioError, without_secrets
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records.request_records import request_of
from shardstudio.requests.prepared import TiledInputs
from shardstudio.requests.tasks import DrawRequest, Steering
from shardstudio.requests.upscale import UpscaleRequest
from shardstudio_ui.studio import Form, is_owner, on
from shardstudio_ui.tabs.form import control_fields
from shardstudio_ui.tabs.form.common_settings import PARTS, VARIANT
from shardstudio_ui.tabs.task_tab import Inputs, TaskTab
from shardstudio_ui.widgets import fold
from shardstudio_ui.widgets.fields import Fields
from shardstudio_ui.widgets.pictures import picture_box
from shardstudio_ui.widgets.results import Before, Results

_USUAL_CONTROL = Steering(preprocess="tile", scale=0.5, end=1.0)
_ADVISED_BY_NET = ("preprocess", "scale", "end")


class UpscaleTab(TaskTab):
    task = UpscaleRequest
    title = "Upscale"
    names_its_model = False
    prompt_hint = "Left empty, it is the picture's own"
    size_label = "Tile size"
    boxes = ("image",)
    advised = (*TaskTab.advised, "strength")
    taken = (
        *("model", VARIANT, "base", *PARTS, "loras", "steps", "guidance"),
        *("negative_prompt", "sampler", "emphasis", "clip_skip"),
    )
    batch_uses = MappingProxyType({"image": "Picture"})
    examples = MappingProxyType(
        {
            True: {"shapes on a plain background": "shapes"},
            False: {"a house, illustration": "house"},
        }
    )

    def take(self, path: Path, visitor: str) -> Form:
        """With the model and the LoRAs that drew it, if those can upscale."""
        values = super().take(path, visitor)
        try:
            made = request_of(read_record(path))
            model = {name: getattr(made, name) for name in ("model", "base", VARIANT)}
            if isinstance(made, DrawRequest | UpscaleRequest):
                self._studio.engine.recommended(self.kind, model, visitor == OWNER)
                shown = super().restore(made, {}, visitor, {})
                values |= {key: shown[key] for key in self.taken}
        except StudioError:  # the tab's own model then redraws it
            pass
        return values

    def restore(self, request: Any, inputs: Inputs, visitor: str, now: Form) -> Form:
        values = super().restore(request, inputs, visitor, now)
        values |= self._control.shown(next(iter(request.controls), None))
        return values | {slot: self._stored(path, visitor) for slot, path in inputs.items()}

    def _stand_in(self, size: tuple[int, int] | None) -> Image.Image | None:
        """Its true size decides the tiles. Its pixels are never touched, and so take no memory."""
        return Image.new("L", size, None) if size else None

    def _settings(self) -> None:
        fields, studio, advice = self.fields, self._studio, self._start.request
        assert isinstance(advice, UpscaleRequest)
        fields.add("image", picture_box("Picture", "Drop, paste or click", "upscale-image"))
        with gr.Row():
            fields.slider("scale", "Scale", info=None)
            fields.slider("strength", "Strength", advice.strength, step=0.01, info=None)
        self._outcome = gr.HTML(elem_id="upscale-outcome", apply_default_css=False)
        fields.model("upscaler", studio, "upscaler", "First pass", blank="Lanczos")
        self._model_size_and_seed()
        self._steps_and_loras()
        self._negative_prompt_and_sampler()
        self._control = control = Fields(Steering, self.form, "control_")
        with self._while_used("controls"), fold("Control"):
            look = {"family": self._family, "blank": "None"}
            control.model("controlnet", studio, "controlnet", "ControlNet", **look)
            control_fields.map_and_scale(control, _USUAL_CONTROL)
            control_fields.details(control, _USUAL_CONTROL, self._family, self._while_used)

    def _stage(self) -> Results:
        hint = "Add a picture, or press Upscale above any result. Then press Generate."
        return Results(self._studio, self.kind, _before, hint=hint, takesDrops=True)

    def _wire(self) -> None:
        sizing, control = self.sizing, self._control
        keys = "image", "scale", "strength", "size", "model", "files"
        changes = [self.form[key].change for key in keys]
        on(changes, self._outcome_html, sizing, self._outcome, trigger_mode="always_last")
        advised = [control[name] for name in _ADVISED_BY_NET]
        on([control.picked("controlnet")], self._advice_of_the_net, sizing, advised)
        outputs = [control["controlnet"], control["mode"]]
        on([self._family.change], self._net_of_the_family, sizing, outputs)

    def _outcome_html(self, values: Form, request: gr.Request) -> str:
        own = ("image", "scale", "strength", "size", "model", "base", VARIANT)
        fields = {name: v for name, v in self.sizing_fields(values).items() if name in own}
        if "image" not in fields:
            return ""
        try:
            subject = self._studio.engine.subject(self.kind, fields, is_owner(request))
        except StudioError as error:
            return f'<p class="notice">{escape(without_secrets(str(error)))}</p>'
        assert isinstance(subject.inputs, TiledInputs)
        (width, height), tiles = subject.inputs.tiling.size, subject.work.tiles
        how = f"redrawn in {counted(tiles, 'tile')}" if tiles else "and is only enlarged"
        return f'<p class="hint">It becomes {width}x{height}, {how}.</p>'

    def _advice_of_the_net(self, values: Form, request: gr.Request) -> Any:
        if not (net := values[self._control.key("controlnet")]):
            return gr.skip()
        try:
            chosen: Any = self._chosen(values, request, controls=[{"controlnet": net}])
        except StudioError:  # the forecast says what is wrong with it
            return gr.skip()
        return [getattr(chosen.request.controls[0], name) for name in _ADVISED_BY_NET]

    def _net_of_the_family(self, values: Form, request: gr.Request) -> Any:
        """Another family's ControlNet is taken out."""
        try:
            family = self._chosen(values, request).stack.family.name
        except StudioError:
            return gr.skip()
        modes, net = control_fields.modes_of(family), values[self._control.key("controlnet")]
        if net and not self._suits(net, family, is_owner(request)):
            return "", gr.update(choices=modes, value="")
        return gr.skip(), gr.update(choices=modes)

    def _unused(self, chosen: Any) -> tuple[str, ...]:
        modes = () if chosen.stack.family.control_modes else (control_fields.MODE,)
        return *super()._unused(chosen), *modes

    def _read(self, values: Form) -> dict[str, Any]:
        control = self._control.read(values)
        return super()._read(values) | {"controls": [control] if "controlnet" in control else []}

    def _sizing_keys(self) -> list[str]:
        own = map(self._control.key, ("controlnet", "scale", "preprocess", "mode"))
        return [*super()._sizing_keys(), "scale", *own]


def _before(request: UpscaleRequest) -> Before:
    return Path(str(request.image)), (0, 0, 0, 0)
