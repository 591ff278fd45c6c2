"""Below Model: which variant a single file is taken as, and the owner's buttons to correct that."""

import json
import uuid
from html import escape
from typing import Any

import gradio as gr

from shardstudio.checkpoints.files.assumptions import Assumption
from shardstudio.engine.engine import require_owner
from shardstudio.errors import StudioError
from shardstudio.requests.tasks import WEIGHT_SUFFIXES, Request
from shardstudio_ui.studio import PRIVATE, Form, Studio, explained, is_owner, named, visitor_of
from shardstudio_ui.widgets import action_list, action_of, button, hidden, in_browser
from shardstudio_ui.widgets.pictures import parsed

KEY = "model_variant"  # in the form: a restored picture's variant, by the name of its model


class ModelVariant:
    def __init__(self, studio: Studio, kind: str, form: Form) -> None:
        self._resolver, self._kind, self._form = studio.engine.resolver, kind, form
        self._shown = action_list(f"{kind}-variant")
        form[KEY] = hidden({})

    def follow(self, picked: Any) -> Any:
        """``picked`` fires when the user picks a model. Returns a trigger for a correction."""
        inputs = {key: self._form[key] for key in ("model", "base", KEY)}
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
        in_browser([picked], '() => "{}"', None, inputs[KEY])
        return self._shown.click(correct, widgets, inputs[KEY], **PRIVATE).success

    def _assumption(self, values: Form, request: gr.Request) -> Assumption | None:
        return self._resolver.assumption(self._kind, values | field_in(values), is_owner(request))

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


def value_of(request: Request) -> Form:
    restored = {request.model: request.model_variant} if request.model_variant else {}
    return {KEY: json.dumps(restored)}


def field_in(values: Form) -> dict[str, str | None]:
    """As the request has it."""
    restored = parsed(dict[str, str], values.get(KEY) or "{}", "The restored variant")
    return {KEY: restored.get(values["model"]) if values["model"] else None}
