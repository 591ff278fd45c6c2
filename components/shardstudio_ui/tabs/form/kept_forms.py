"""Keeps a form in the browser, over a reload and a restart. docs/formats.md has the format."""

from typing import Any

import gradio as gr

from shardstudio_ui.studio import Form, Studio
from shardstudio_ui.widgets import in_browser, script


def keep(studio: Studio, blocks: Any, name: str, form: Form) -> None:
    kept = {key: widget for key, widget in form.items() if not isinstance(widget, gr.State)}
    # The demo's models, sizes and steps would be wrong for real models.
    place = f"shardstudio.{'demo.' * studio.settings.demo}form.{name}"
    widgets = list(kept.values())
    ids = {key: widget._id for key, widget in kept.items()}
    in_browser([blocks.load], script("kept-forms", "load", place, ids), widgets, widgets)
    for key, widget in kept.items():  # one by one, as reading them all would slow typing down
        in_browser([widget.change], script("kept-forms", "save", place, key), widget)
