"""Widgets of our own. Each is a gr.HTML that a module in assets/page draws. Its value is JSON."""

import contextlib
import json
from collections.abc import Iterator
from html import escape
from typing import Any

import gradio as gr

from shardstudio_ui.server.routes import PREFIX


def widget(module: str, elem_id: str, value: Any = None, **settings: Any) -> Any:
    """The module's ``mount`` gets ``settings``. ``answer`` is a second prop, for the server."""
    return gr.HTML(
        json.dumps(value),
        html_template="",  # so that Gradio never draws over the module's work
        js_on_load=mounted(module, **settings),
        apply_default_css=False,
        elem_id=elem_id,
        elem_classes="widget",
        answer="null",
    )


def mounted(module: str, **settings: Any) -> str:
    """For a gr.HTML's ``js_on_load``."""
    arguments = f"{{ element, props, trigger, watch }}, {json.dumps(settings)}"
    return f"{_imported(module)}.then((module) => module.mount({arguments}));"


def script(module: str, function: str, *first: Any) -> str:
    """For an event's ``js``. The function gets ``first``, and then the event's inputs."""
    arguments = "".join(f"{json.dumps(argument)}, " for argument in first)
    return f"async (...inputs) => (await {_imported(module)}).{function}({arguments}...inputs)"


def in_browser(triggers: list[Any], js: str, inputs: Any = None, outputs: Any = None) -> Any:
    """An event that asks nothing of the server."""
    return gr.on(triggers, None, inputs, outputs, js=js, trigger_mode="multiple")


def holds_generate(event: Any, *, shows_canvas: bool = False) -> None:
    """For an event that fills a form. assets/page/page.js notices its start."""
    event.success(None, js=script("pending", "fillingEnds", True, shows_canvas))
    event.failure(None, js=script("pending", "fillingEnds", False, False))


def hidden(value: Any = None) -> Any:
    """A JSON value that lives in the browser, where gr.State lives in the server."""
    return gr.HTML(
        json.dumps(value), html_template="", js_on_load=None, elem_classes="hidden-value"
    )


@contextlib.contextmanager
def fold(title: str, ending: str = "") -> Iterator[None]:
    """Unlike gr.Accordion's, its fields exist while it is closed, and so report their changes.

    The title loses its ``ending`` while the model does not use a part of the fold.
    """
    words = f'<span>{escape(title)}<span class="ending">{escape(ending)}</span></span>'
    with gr.Column(elem_classes="fold", min_width=0):
        button = f'<button type="button" class="fold-title" aria-expanded="false">{words}'
        gr.HTML(f"{button}</button>", js_on_load=None, apply_default_css=False)
        with gr.Column(elem_classes="fold-body", min_width=0):
            yield


def _imported(module: str) -> str:
    return f'import(new URL("{PREFIX}page/{module}.js", document.baseURI))'
