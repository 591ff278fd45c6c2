"""What the server keeps of each page. A plain HTTP client starts a session with every call."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from gradio.blocks import BlocksConfig

_MOST_PAGES = 1000
_T = TypeVar("_T")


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


class _Config(BlocksConfig):
    def __copy__(self) -> Any:
        copy = super().__copy__()
        copy.config_for_block = lambda *_: {}
        return copy


def without_deep_links(blocks: Any) -> None:
    """Each session would describe every component anew, on the event loop, and keep the result.

    Only deep links read those descriptions, and the guard closes their route.
    """
    blocks.default_config.__class__ = _Config
