"""What changes by itself: the panel, the queue and the results. assets/page/live.js polls for it.

It stays out of Gradio's events, which cost a browser far more than a plain request. The page says
which version of each part it shows, so a lost answer is made good by the next.
"""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pydantic
from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardstudio_ui.server.routes import LIVE_PATH, json_route
from shardstudio_ui.widgets import script

_MOST_PAGES = 1000
_T = TypeVar("_T")


@dataclass
class Poll:
    visitor: str
    session: str
    shows_history: bool
    is_busy: bool = False  # a source sets it to be asked again sooner


@dataclass(frozen=True)
class Part:
    """A widget's prop. With ``make``, ``content`` only stands for the value that this returns."""

    widget: Any
    content: Hashable
    make: Callable[[], str] | None = None
    prop: str = "value"


class PerPage(Generic[_T]):
    """An object for each open page. Unlike gr.State, a plain route can reach it too."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._objects: LRUCache[str, _T] = LRUCache(_MOST_PAGES)

    def of(self, session: str) -> _T:
        with self._lock:
            if session not in self._objects:
                self._objects[session] = self._make()
            return self._objects[session]


class _Body(pydantic.BaseModel):
    shows_history: bool = False
    versions: dict[str, str] = {}


class Live:
    def __init__(self) -> None:
        self._sources: list[Callable[[Poll], Iterable[Part]]] = []

    def add(self, source: Callable[[Poll], Iterable[Part]]) -> None:
        self._sources.append(source)

    def route(self) -> Route:
        async def answer(request: Request, body: _Body) -> Response:
            session = request.query_params.get("session_hash")  # the guard has checked it
            if not session:
                return Response("The request names no page.", 400)
            poll = Poll(request.state.visitor, session, body.shows_history)
            parts = await asyncio.to_thread(self._news, poll, body.versions)
            app = request.app.get_blocks().app_id
            return JSONResponse({"app": app, "isBusy": poll.is_busy, "parts": parts})

        return json_route(LIVE_PATH, _Body, answer)

    def _news(self, poll: Poll, versions: dict[str, str]) -> list[dict[str, Any]]:
        news = []
        for part in (part for source in self._sources for part in source(poll)):
            name = f"{part.widget.elem_id or part.widget._id}.{part.prop}"
            version = str(hash(part.content))
            if versions.get(name) != version:
                value = part.make() if part.make else part.content
                target = {"id": part.widget._id, "prop": part.prop, "value": value}
                news.append(target | {"name": name, "version": version})
        return news


def start_on(trigger: Any) -> None:
    trigger(None, js=script("live", "start"))


def refresh_after(event: Any) -> None:
    event.then(None, js=script("live", "refresh"))


def signal(widget: Any, content: Hashable) -> Part:
    """Fires a hidden widget's ``change`` whenever ``content`` changes, and reveals none of it."""
    return Part(widget, str(hash(content)))
