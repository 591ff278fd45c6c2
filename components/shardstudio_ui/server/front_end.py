"""Adapts Gradio's own page and queue to an app with hundreds of widgets that is mostly idle."""

from pathlib import Path
from typing import Any

import jinja2
from gradio import routes

from shardstudio_ui.server.picture_routes import PREFIX

_ENTRY = '<script type="module"'


def load_tree_script() -> None:
    """assets/page/gradio-tree.js must run before Gradio's script, and ``head`` comes after it."""
    folder = Path(routes.STATIC_TEMPLATE_LIB) / "frontend"
    (core,) = folder.glob("assets/core-*.js")
    (status,) = folder.glob("assets/statustracker-*.js")
    script = (
        f'{_ENTRY}>import {{ AppTree }} from "./assets/{core.name}"; '
        f'import {{ adopt }} from "./{PREFIX}page/gradio-tree.js"; '
        f'import "./assets/{status.name}"; adopt(AppTree);</script>'
    )
    page = (folder / "index.html").read_text("utf-8").replace(_ENTRY, script + _ENTRY, 1)
    # Gradio's page for a share link would load another copy of its script, from another server.
    pages = {"frontend/index.html": page, "frontend/share.html": page}
    files = jinja2.FileSystemLoader(routes.STATIC_TEMPLATE_LIB)
    routes.templates.env.loader = jinja2.ChoiceLoader([jinja2.DictLoader(pages), files])


def poll_less_often(blocks: Any) -> None:
    """Gradio's queue looks for events every millisecond, which takes 7% of a core."""
    blocks._queue.sleep_when_free = 0.02
    blocks._queue.progress_update_sleep_when_free = 0.2
