"""Work that the engine hands to processes without a GPU.

Each starts when needed, and ends when idle or unloaded.
"""

import threading
from collections.abc import Callable
from typing import Any

from shardstudio.engine.fleet.processes import WorkerFailed, Workers, ignore
from shardstudio.errors import StudioError
from shardstudio.protocol import Setup, Update


class Helper:
    """Any thread may call it. Calls run one at a time."""

    remedy = "Try again"

    def __init__(self, hang_seconds: float, idle_seconds: float | None = None) -> None:
        self._hang_seconds, self.idle_seconds = hang_seconds, idle_seconds
        self._calling = threading.Lock()
        self._lock = threading.Lock()  # apart, so that an unload does not wait for a download
        self._process: Workers | None = None
        self._loaded: object = None
        self._idle_timer: threading.Timer | None = None
        self._closed = False

    @property
    def is_running(self) -> bool:
        return (process := self._process) is not None and not process.dead

    def call(
        self,
        setup: Setup,
        task: object,
        update: Callable[[Update], None] = ignore,
        versions: object = (),
    ) -> Any:
        """Without a task, it only starts. Other ``versions`` of its files start it anew."""
        with self._calling:
            try:
                return self._attempt(setup, task, update, versions)
            except WorkerFailed as error:
                if not error.failure.is_loss:
                    raise
                return self._attempt(setup, task, update, versions)  # once more, if it was killed
            finally:
                self._restart_idle_timer()

    def unload(self) -> None:
        """Gives all of its memory back. The next call starts it again."""
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.close()

    def close(self) -> None:
        self._closed = True
        self.unload()

    def _attempt(
        self, setup: Setup, task: object, update: Callable[[Update], None], versions: object
    ) -> Any:
        with self._lock:
            if self._closed:
                raise StudioError(f"The server is stopping. {self.remedy} when it has started.")
            if self._process and (self._process.dead or self._loaded != (setup, versions)):
                self._process.close()
                self._process = None
            is_new, self._loaded = self._process is None, (setup, versions)
            process = self._process = self._process or Workers([setup], self._hang_seconds)
        try:
            if is_new:
                process.started(update)
            answers = None if task is None else process.run(task, update)
        except WorkerFailed:
            if process is not self._process:
                raise StudioError(f"The models were unloaded meanwhile. {self.remedy}.") from None
            raise
        return answers[0] if answers else None

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.idle_seconds is not None and self._process:
            self._idle_timer = threading.Timer(self.idle_seconds, self._time_is_up)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _time_is_up(self) -> None:
        with self._calling:
            if threading.current_thread() is self._idle_timer:  # no call has come since
                self.unload()
