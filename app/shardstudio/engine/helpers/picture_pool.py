"""Runs heavy picture work in a few helper processes, so that the web process stays small."""

import contextlib
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shardstudio.engine.fleet.processes import WorkerFailed
from shardstudio.engine.helpers import Helper
from shardstudio.errors import StudioError
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import MAX_PIXELS, stored_size
from shardstudio.protocol import Pictures
from shardstudio.requests.options import PictureSource

T = TypeVar("T")
LIGHT_PIXELS = 3_000_000  # such work takes less time than starting a process
_HELPERS = 2
_LIGHT_BYTES = 8 * 2**20  # some formats are read whole, even for their header
_IDLE_SECONDS, _HANG_SECONDS = 10, 600


class PicturePool:
    """Calls start in order, while a helper is free and their pixels together are within bounds."""

    def __init__(self) -> None:
        self._light = threading.Semaphore(_HELPERS)
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._helpers = [Helper(_HANG_SECONDS, _IDLE_SECONDS) for _ in range(_HELPERS)]
        self._busy: dict[Helper, int] = {}  # each with the pixels of its call

    def run(self, pixels: int, function: Callable[..., T], *arguments: Any) -> T:
        """``pixels`` is how many it will hold. Its module must not import Gradio."""
        if pixels <= LIGHT_PIXELS:
            with self._light:
                return function(*arguments)
        with self._turn(pixels) as helper:
            try:
                result, error = helper.call(Pictures(), functools.partial(function, *arguments))
            except WorkerFailed:
                result, error = None, MemoryError()
        if isinstance(error, MemoryError):
            raise StudioError(
                f"Work on {pixels / 1e6:.0f} megapixels was ended, probably for lack of host "
                "memory. Free some, or use a smaller picture."
            )
        if error:
            raise error
        return result

    def read(self, function: Callable[..., T], path: Path, *arguments: Any) -> T:
        """For a function whose work is that of reading the picture in its first argument."""
        return self.run(self.pixels(path), function, path, *arguments)

    def pixels(self, *sources: PictureSource) -> int:
        return sum(math.prod(self.size(source)) for source in sources)

    def size(self, source: PictureSource, role: str = "image") -> Size:
        """Raises BadInput for what is no picture, or is too large."""
        if isinstance(source, Path) and source.is_file() and source.stat().st_size > _LIGHT_BYTES:
            with source.open("rb") as file:
                is_lazy = file.read(2) in (b"\xff\xd8", b"\x89P")  # JPEG and PNG
            if not is_lazy:
                return self.run(LIGHT_PIXELS + 1, stored_size, source, role)
        return stored_size(source, role)

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    @contextlib.contextmanager
    def _turn(self, pixels: int) -> Iterator[Helper]:
        def may_start() -> bool:
            in_hand = sum(self._busy.values())
            has_room = len(self._busy) < _HELPERS and in_hand + pixels <= MAX_PIXELS
            return self._waiting[0] is ticket and (has_room or not self._busy)

        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                self._changed.wait_for(may_start)
                free = (helper for helper in self._helpers if helper not in self._busy)
                helper = max(free, key=lambda helper: helper.is_running)
                self._busy[helper] = pixels
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield helper
        finally:
            with self._changed:
                del self._busy[helper]
                self._changed.notify_all()
