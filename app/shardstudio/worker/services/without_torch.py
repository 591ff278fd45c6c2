"""The work that the web process hands over although it needs no torch."""

import contextlib
from collections.abc import Callable
from typing import Any

import psutil

from shardstudio.checkpoints.hub.download import download
from shardstudio.events import meter
from shardstudio.worker.service import Channel, Service

_LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 5)  # Windows has classes


class Fetcher(Service):
    """A download has a process of its own, which a cancel can end at once."""

    def start(self, channel: Channel) -> None:
        download(self._setup.parts, meter(channel.send, "Downloading"))


class PictureWork(Service):
    def start(self, channel: Channel) -> None:
        with contextlib.suppress(psutil.AccessDenied):  # it may be lower already
            psutil.Process().nice(_LOW_PRIORITY)  # so that the page answers first

    def run(self, task: Callable[[], Any], channel: Channel) -> tuple[Any, Exception | None]:
        """An error goes back as it is, since the caller tells a full disk from a bad file."""
        try:
            return task(), None
        except Exception as error:
            return None, error
