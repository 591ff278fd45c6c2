"""All that reaches inside Gradio's server, where it has no public way. Check it after upgrades."""

import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jinja2
from cachetools import LRUCache
from gradio import http_server, routes
from gradio.blocks import BlocksConfig
from gradio.exceptions import ServerFailedToStartError

from shardstudio_ui.server.routes import PREFIX

Hook = Callable[[Any, list[Any], Any], list[Any]]  # from a handler, its values and the session
_ENTRY = '<script type="module"'
_NO_CONFIG = MappingProxyType[str, Any]({})  # shared, as a session has one for each component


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


def forget_old_sessions(blocks: Any) -> None:
    """Gradio bounds the sessions' messages, but would keep a set of events for each for ever."""
    queue = blocks._queue
    queue.pending_event_ids_session = LRUCache(2 * queue.pending_messages_per_session.max_size)


def intercept(blocks: Any, hook: Hook) -> None:
    """Steps in before Gradio converts an event's inputs, since its own refusals name no cause."""
    preprocess = blocks.preprocess_data

    async def hooked(function: Any, values: list[Any], session: Any, *rest: Any) -> Any:
        return await preprocess(function, hook(function, values, session), session, *rest)

    blocks.preprocess_data = hooked


def converted_by(convert: Callable[[Any], Any], widget: Any) -> Any:
    """In place of the widget's own conversion. A subclass would make Gradio write a stub file."""
    widget.preprocess = convert
    return widget


def keep_conversions(function: Any, values: list[Any], session: Any) -> list[Any]:
    """A hook. Gradio makes a widget anew for a session whenever it is among an event's outputs."""
    for widget in function.inputs:
        if "preprocess" in vars(widget) and widget._id in session:
            converted_by(widget.preprocess, session[widget._id])
    return values


class _Config(BlocksConfig):
    def __copy__(self) -> Any:
        copy = super().__copy__()
        copy.config_for_block = lambda *_: _NO_CONFIG
        return copy


def without_deep_links(blocks: Any) -> None:
    """Each session would describe every component anew, on the event loop, and keep the result.

    Only deep links read those descriptions, and the guard closes their route.
    """
    blocks.default_config.__class__ = _Config


def keep_first_upload() -> None:
    """On Windows, Gradio would write a repeated upload over the first while that is being read."""
    routes.move_uploaded_files_to_cache = _move_new_uploads


def _move_new_uploads(files: list[str], targets: list[str]) -> None:
    for file, target in zip(files, targets, strict=True):
        if Path(target).exists():  # its folder is named by the content
            Path(file).unlink()
            Path(target).touch()  # it counts as new
        else:
            shutil.move(file, target)


def start_without_time_limit() -> None:
    """Gradio gives its server five seconds, and then says that the port is taken."""
    http_server.Server.run_in_thread = _run_in_thread


def _run_in_thread(server: Any) -> None:
    server.reloader = None  # it would reload only a page that app.py itself holds
    server.thread = threading.Thread(target=server.run, daemon=True)
    server.thread.start()
    while server.thread.is_alive() and not server.started:
        time.sleep(0.01)
    if not server.started:
        raise ServerFailedToStartError
