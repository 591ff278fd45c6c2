"""The server's settings that a restored picture was made with, where today's are others."""

import json
from html import escape
from typing import Any

import gradio as gr

from shardstudio.engine.intake.job_settings import in_words
from shardstudio.requests.rendering import Rendering
from shardstudio_ui.studio import Form, on
from shardstudio_ui.widgets import hidden, in_browser
from shardstudio_ui.widgets.pictures import parsed

KEY = "rendering"


def lay_out(kind: str, form: Form) -> None:
    """Beside Generate, since they hold for every job of the tab until they are dropped."""

    def show(values: Form, request: gr.Request) -> str:
        text = in_words(rendering_in(values))
        return text and f'<p class="notice">As in the restored picture: {escape(text)}.</p>'

    with gr.Row(elem_classes="batch-notice"):
        notice = gr.HTML(elem_id=f"{kind}-rendering")
        drop = gr.Button("Use the server's settings", size="sm", scale=0, min_width=0)
    form[KEY] = hidden({})
    on([form[KEY].change], show, {KEY: form[KEY]}, notice, trigger_mode="always_last")
    in_browser([drop.click], '() => "{}"', None, form[KEY])


def value_of(rendering: Rendering) -> Form:
    return {KEY: json.dumps(rendering.given)}


def rendering_in(values: Form) -> Rendering:
    return Rendering.of(parsed(dict[str, Any], values.get(KEY) or "{}", "A restored setting"))
