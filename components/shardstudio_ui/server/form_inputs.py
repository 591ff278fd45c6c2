"""Which stored inputs each open page has, in its forms or for Undo. Delete spares those."""

import re
from collections.abc import Collection
from typing import Any

import gradio as gr

from shardstudio.store.erasing import Eraser
from shardstudio_ui.studio import PRIVATE, Studio, explained, visitor_of
from shardstudio_ui.tabs.task_tab import TaskTab
from shardstudio_ui.widgets import hidden, in_browser, script

_DIGEST = "[0-9a-f]{32}"
# In the browser, so that the server hears only of another picture, and not of each stroke.
_LIST = f"""async (listed, canvas, ...boxes) => {{
    await new Promise((done) => setTimeout(done)); // for the canvas to put its last picture aside
    const canRedo = await ({script("canvas", "canRedo")})();
    const forRedo = canRedo ? JSON.parse(listed).canvas : [];
    let forUndo = "";
    try {{ forUndo = sessionStorage.getItem("shardstudio.earlier-paintings"); }} catch {{}}
    const digests = (...texts) => [...new Set(texts.join().match(/{_DIGEST}/g))].sort();
    return JSON.stringify({{ canvas: digests(canvas, forUndo, forRedo), boxes: digests(boxes) }});
}}"""


def follow(studio: Studio, blocks: Any, tabs: Collection[TaskTab]) -> Any:
    """A hidden value for ``report``."""
    eraser = studio.engine.store.eraser

    def changed(value: Any, request: gr.Request) -> None:
        with explained():
            report(eraser, value, request)

    def closed(request: gr.Request) -> None:
        eraser.page_closed(request.session_hash)

    (canvas,) = (tab.form["canvas"] for tab in tabs if "canvas" in tab.form)
    boxes = [
        tab.form[key]
        for tab in tabs
        for key in (*tab.inputs, "files", "masks")
        if key in tab.form and key != "canvas"
    ]
    listed = hidden({})
    changes = [blocks.load, canvas.change, *(box.change for box in boxes)]
    in_browser(changes, _LIST, [listed, canvas, *boxes], listed)
    listed.change(changed, listed, trigger_mode="always_last", **PRIVATE)
    blocks.unload(closed)
    return listed


def report(eraser: Eraser, value: Any, request: gr.Request) -> None:
    digests = set(re.findall(_DIGEST, str(value)))
    eraser.page_has(visitor_of(request), request.session_hash, digests)
