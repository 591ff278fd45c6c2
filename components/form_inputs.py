"""Which stored inputs a page's forms have. Delete spares those until they leave the form."""

import re
from collections.abc import Iterable
from typing import Any

import gradio as gr

from components.studio import PRIVATE, Studio, explained, visitor_of
from components.task_tab import TaskTab
from components.widgets import hidden, in_browser

_DIGEST = "[0-9a-f]{32}"
# In the browser, so that the server hears only of another picture, and not of each stroke.
_LIST = f"(...values) => JSON.stringify([...new Set(values.join().match(/{_DIGEST}/g))].sort())"


def follow(studio: Studio, tabs: Iterable[TaskTab]) -> Any:
    """A hidden value for ``digests_in``."""

    def changed(value: Any, before: set[str], request: gr.Request) -> set[str]:
        now = digests_in(value)
        with explained():
            studio.engine.store.eraser.left_the_form(visitor_of(request), before - now)
        return now

    widgets = [
        tab.form[key] for tab in tabs for key in (*tab.inputs, "files", "masks") if key in tab.form
    ]
    listed, before = hidden([]), gr.State(set())
    in_browser([widget.change for widget in widgets], _LIST, widgets, listed)
    listed.change(changed, [listed, before], before, trigger_mode="always_last", **PRIVATE)
    return listed


def digests_in(value: Any) -> set[str]:
    return set(re.findall(_DIGEST, str(value)))
