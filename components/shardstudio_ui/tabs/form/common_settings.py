"""Lays out the settings that every task has."""

import json
import uuid
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import gradio as gr

from shardstudio.checkpoints.files.assumptions import Assumption
from shardstudio.engine.engine import require_owner
from shardstudio.errors import StudioError
from shardstudio.requests.tasks import WEIGHT_SUFFIXES, Lora, Request
from shardstudio_ui.studio import PRIVATE, Form, Studio, explained, is_owner, named, visitor_of
from shardstudio_ui.widgets import fold, hidden, in_browser, script, widget
from shardstudio_ui.widgets.actions import action_list, action_of, button
from shardstudio_ui.widgets.fields import Fields, bounds_of, model_list
from shardstudio_ui.widgets.pictures import parsed

PARTS = {
    "vae": "VAE",
    "text_encoder": "Text encoder (CLIP-L, Qwen)",
    "text_encoder_2": "Second text encoder (T5, CLIP-G)",
}
_SIZES = ("1024x1024", "1216x832", "832x1216", "1344x768", "768x1344", "768x768", "512x512")
_DEMO_SIZES = ("64x64", "128x128")
VARIANT = "model_variant"  # in the form: a restored picture's variant, by the name of its model


def size_and_seed(studio: Studio, kind: str, fields: Fields, label: str) -> None:
    with gr.Row(elem_classes="size-and-seed"):
        sizes = [("Automatic", ""), *(_DEMO_SIZES if studio.settings.demo else _SIZES)]
        look = {"min_width": 90, "scale": 1}
        size = gr.Dropdown(
            sizes,
            value="",
            label=label,
            allow_custom_value=True,
            elem_classes="takes-typed",
            **look,
        )
        fields.add("size", size)
        seed = fields.number("seed", "Seed", -1, **look)
        reuse = gr.Button("Reuse", size="sm", scale=0, min_width=0)
        random = gr.Button("Random", size="sm", scale=0, min_width=0)
    in_browser([reuse.click], script("viewer", "seedOf", f"{kind}-result"), seed, seed)
    in_browser([random.click], "() => -1", None, seed)


def steps_and_guidance(studio: Studio, fields: Fields, advice: Request) -> None:
    most = studio.settings.limits.max_steps
    with gr.Row():
        fields.slider("steps", "Steps", advice.steps, most=most, info=None)
        fields.slider("guidance", "Guidance", advice.guidance, step=0.1, info=None)


def model_parts(
    studio: Studio, kind: str, fields: Fields, family: Any, while_used: Callable[[str], Any]
) -> None:
    """``family`` is the state that holds the family of the tab's model."""
    with fold("Model parts"):
        for name, label in PARTS.items():
            with while_used(name):
                fields.model(name, studio, name, label, family=family, blank="The model's own")
        info = "Supplies what a single-file model lacks."
        fields.model("base", studio, kind, "Base", blank="Automatic", info=info, single_files=False)


def lora_rows(studio: Studio, kind: str, family: Any) -> Any:
    """The list that adds a LoRA, and a row for each in use. Returns the widget of the rows."""
    name = f"{kind}-add-lora"
    look: Form = {"value": None, "elem_id": name, "interactive": True}  # though no event reads it
    adding = model_list(studio, "lora", "Add a LoRA", family=family, **look)
    low, high = bounds_of(Lora.options()["weight"])
    return widget(
        "lora-rows", f"{kind}-loras", [], low=low, high=high, list=name, listId=adding._id
    )


def loras_in(value: Any) -> list[dict[str, Any]]:
    """The request checks their fields."""
    return parsed(list[dict[str, Any]], value, "A LoRA")


def rows_for(loras: Sequence[Lora]) -> str:
    return json.dumps([{"source": lora.source, "weight": lora.weight} for lora in loras])


class ModelVariant:
    """Below Model: what a single file is taken as, and the owner's buttons to correct that."""

    def __init__(self, studio: Studio, kind: str, form: Form) -> None:
        self._resolver, self._kind, self._form = studio.engine.resolver, kind, form
        self._shown = action_list(f"{kind}-variant")
        form[VARIANT] = hidden({})

    def follow(self, picked: Any) -> Any:
        """``picked`` fires when the user picks a model. Returns a trigger for a correction."""
        inputs = {key: self._form[key] for key in ("model", "base", VARIANT)}
        widgets = set(inputs.values())

        def show(data: dict[Any, Any], request: gr.Request) -> str:
            return self._html(named(inputs, data), request)

        def correct(data: dict[Any, Any], event: gr.EventData, request: gr.Request) -> str:
            with explained():
                self._correct(named(inputs, data), *action_of(event), request)
            return json.dumps({"": uuid.uuid4().hex})  # a new value, so that all is asked again

        # Without triggers it also runs as the page opens, which --offer may do with a single file.
        opens_with_a_file = str(inputs["model"].value).lower().endswith(WEIGHT_SUFFIXES)
        triggers = None if opens_with_a_file else [widget.change for widget in widgets]
        gr.on(triggers, show, widgets, self._shown, trigger_mode="always_last", **PRIVATE)
        in_browser([picked], '() => "{}"', None, inputs[VARIANT])
        return self._shown.click(correct, widgets, inputs[VARIANT], **PRIVATE).success

    def _assumption(self, values: Form, request: gr.Request) -> Assumption | None:
        return self._resolver.assumption(
            self._kind, values | variant_field(values), is_owner(request)
        )

    def _correct(self, values: Form, variant: str, shown_for: str, request: gr.Request) -> None:
        require_owner(visitor_of(request), "say what a file is")
        if shown_for == values["model"] and (assumption := self._assumption(values, request)):
            assumption.correct(variant)

    def _html(self, values: Form, request: gr.Request) -> str:
        try:
            assumption = self._assumption(values, request)
        except StudioError:  # the forecast says what is wrong with the model
            assumption = None
        if assumption is None:
            return ""
        taken, buttons = assumption.taken, []
        for variant in reversed(assumption.variants) if is_owner(request) else ():
            is_set = str(variant == taken and assumption.is_confirmed).lower()
            title = escape(variant.title)
            buttons.append(button(variant.name, values["model"], title, aria_pressed=is_set))
        text = f"Taken as <b>{escape(taken.title)}</b>, {escape(assumption.ground)}."
        choices = f"<div>This file is {''.join(buttons)}</div>" if buttons else ""
        return f'<div class="model-variant"><p class="hint">{text}</p>{choices}</div>'


def variant_value(request: Request) -> Form:
    restored = {request.model: request.model_variant} if request.model_variant else {}
    return {VARIANT: json.dumps(restored)}


def variant_field(values: Form) -> dict[str, str | None]:
    """As the request has it."""
    restored = parsed(dict[str, str], values.get(VARIANT) or "{}", "The restored variant")
    return {VARIANT: restored.get(values["model"]) if values["model"] else None}
