"""Unloads the models when no job needs them, so that other programs can have the cards."""

import threading
import time
from collections.abc import Callable

from shardstudio.engine.fleet.fleet import Fleet

_POLL_SECONDS = 0.25


class IdleUnloader:
    def __init__(
        self,
        fleet: Fleet,
        lock: threading.Condition,
        is_idle: Callable[[], bool],
        seconds: float | None,
    ) -> None:
        """``is_idle`` is called under the engine's ``lock``. No ``seconds`` means never."""
        self._fleet, self._lock, self._is_idle = fleet, lock, is_idle
        self._used_at = time.monotonic()
        self._closed = threading.Event()
        if seconds is not None:
            threading.Thread(target=self._watch, args=[seconds], daemon=True).start()

    def note_use(self) -> None:
        """A short job may begin and end between two looks."""
        self._used_at = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, seconds: float) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                if not self._is_idle():
                    self.note_use()
                    continue
                if time.monotonic() - self._used_at < seconds or not self._fleet.deployments:
                    continue
                retired = self._fleet.retire_all()
            self._fleet.unload(retired)
