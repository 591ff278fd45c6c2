"""Runs heavy picture work in a few helper processes, so that the web process stays small."""

import contextlib
import math
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shardstudio.engine.fleet import launching
from shardstudio.errors import StudioError
from shardstudio.imaging import helper
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import MAX_PIXELS, stored_size
from shardstudio.requests.options import PictureSource

T = TypeVar("T")
LIGHT_PIXELS = 3_000_000  # such work takes less time than starting a process
_HELPERS = 2
_LIGHT_BYTES = 8 * 2**20  # some formats are read whole, even for their header
_IDLE_SECONDS = 10  # a helper then ends, which gives all of its memory back


class _Helper:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=helper.serve, args=(theirs,), daemon=True)
        with theirs:
            launching.start(context, self._process)
        self.retirement: threading.Timer | None = None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        self._connection.send((function, arguments))
        return self._connection.recv()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def close(self) -> None:
        self.kill()
        self._connection.close()


class PicturePool:
    """Calls start in order, while a helper is free and their pixels together are within bounds."""

    def __init__(self) -> None:
        self._light = threading.Semaphore(_HELPERS)
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._running: list[int] = []  # the pixels of each call
        self._idle: list[_Helper] = []
        self._busy: set[_Helper] = set()
        self._closed = False

    def run(self, pixels: int, function: Callable[..., T], *arguments: Any) -> T:
        """``pixels`` is how many it will hold. Its module must not import Gradio."""
        if pixels <= LIGHT_PIXELS:
            with self._light:
                return function(*arguments)
        with self._turn(pixels):
            for _ in range(2):  # a helper that was killed costs one more try
                with contextlib.suppress(EOFError, OSError), self._helper() as process:
                    result, error = process.call(function, arguments)
                    break
            else:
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
        with self._changed:
            self._closed = True
            idle, busy, self._idle = self._idle, list(self._busy), []
        for process in idle:
            process.close()
        for process in busy:
            process.kill()

    @contextlib.contextmanager
    def _turn(self, pixels: int) -> Iterator[None]:
        def may_start() -> bool:
            has_room = len(self._running) < _HELPERS and sum(self._running) + pixels <= MAX_PIXELS
            return self._waiting[0] is ticket and (has_room or not self._running)

        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                self._changed.wait_for(may_start)
                self._running.append(pixels)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(pixels)
                self._changed.notify_all()

    @contextlib.contextmanager
    def _helper(self) -> Iterator[_Helper]:
        with self._changed:
            if self._closed:
                raise StudioError("The app is stopping.")
            process = self._idle.pop() if self._idle else _Helper()
            if process.retirement:
                process.retirement.cancel()
            self._busy.add(process)
        try:
            yield process
        except BaseException:
            process.close()
            raise
        finally:
            with self._changed:
                self._busy.remove(process)
        process.retirement = threading.Timer(_IDLE_SECONDS, self._retire, [process])
        process.retirement.daemon = True
        with self._changed:
            self._idle.append(process)
            process.retirement.start()

    def _retire(self, process: _Helper) -> None:
        with self._changed:
            if process not in self._idle:
                return
            self._idle.remove(process)
        process.close()
