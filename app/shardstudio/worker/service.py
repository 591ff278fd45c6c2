"""What the job loop asks of the thing that a worker does."""

import threading
from dataclasses import dataclass
from typing import Any

from shardstudio.events import Tell
from shardstudio.protocol import Report, Share


@dataclass(frozen=True)
class Channel:
    """One task's line to the engine."""

    send: Tell
    stop: threading.Event


class Service:
    most_at_once = 1

    def __init__(self, setup: Any) -> None:
        self._setup = setup

    def start(self, channel: Channel) -> object:
        raise NotImplementedError

    def run(self, task: Any, channel: Channel) -> object:
        raise NotImplementedError(f"{type(self).__name__} takes no tasks")

    def share(self, share: Share) -> None:
        raise NotImplementedError(f"{type(self).__name__} shares no cards")

    def after_task(self) -> None:
        """Called once a task's tensors are freed, however it ended."""

    def report(self) -> Report | None:
        """Called from another thread, at any time."""
        return None
