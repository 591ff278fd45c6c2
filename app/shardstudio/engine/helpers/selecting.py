"""Click to select: keeps the helper that runs Segment Anything, while it is being used."""

import threading
from collections.abc import Callable
from pathlib import Path

from cachetools import LRUCache
from PIL import Image

from shardstudio.checkpoints.files.versions import version_of
from shardstudio.checkpoints.hub.sources import local_versions
from shardstudio.engine.fleet.processes import WorkerFailed, Workers, ignore
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Progress
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.masks.outlines import Outline, Point, reduced
from shardstudio.protocol import KEPT_PICTURES, Click, Select, Update
from shardstudio.settings import Settings

MAX_CLICKS = 4  # being answered or waiting, of all visitors together
IDLE_SECONDS = 300  # the helper then ends, which gives all of its memory back


class Selector:
    """Any thread may select. Clicks are answered one at a time."""

    def __init__(self, settings: Settings, pool: PicturePool) -> None:
        self._settings, self._pool = settings, pool
        self._places = threading.Semaphore(MAX_CLICKS)
        self._turn = threading.Lock()
        self._pictures: LRUCache[object, tuple[Image.Image, Size]] = LRUCache(KEPT_PICTURES)
        self._retirement: threading.Timer | None = None
        # Apart from the turn, so that an unload does not wait for a download.
        self._helper_lock = threading.Lock()
        self._helper: Workers | None = None
        self._helper_versions: object = ()  # of the files that it has loaded
        self._closed = False

    def select(
        self, picture: Path, point: Point, update: Callable[[Update], None] = ignore
    ) -> list[Outline]:
        """What may be meant by a click, the likeliest first; none if nothing is there.

        The point and the outlines are in the pixels of the upright photo.
        """
        if not self._places.acquire(blocking=False):
            raise StudioError(
                f"{MAX_CLICKS} clicks are being answered already. Click again in a moment."
            )
        try:
            if self._turn.locked():
                update(Progress("Waiting for an earlier click"))
            with self._turn:
                click = self._click(picture, point)
                try:
                    return self._answer(click, update)
                finally:
                    self._restart_idle_timer()
        finally:
            self._places.release()

    def unload(self) -> None:
        """The next click starts the helper again."""
        with self._helper_lock:
            helper, self._helper = self._helper, None
            if self._retirement:
                self._retirement.cancel()
        if helper:
            helper.close()

    def close(self) -> None:
        self._closed = True
        self.unload()

    def _click(self, path: Path, point: Point) -> Click:
        pixels = self._pool.pixels(path)  # first, as it explains a file that is not there
        key = path, version_of(path.stat())
        if key not in self._pictures:
            self._pictures[key] = self._pool.run(pixels, reduced, path)
        picture, (width, height) = self._pictures[key]
        if not (0 <= point[0] <= width and 0 <= point[1] <= height):
            raise BadInput("That point is outside the picture. Click on the object to select.")
        return Click(picture, point, (width, height))

    def _answer(
        self, click: Click, update: Callable[[Update], None], may_retry: bool = True
    ) -> list[Outline]:
        if not self._helper or self._helper.dead:
            update(Progress("Starting Segment Anything"))
        helper, is_new = self._living_helper()
        try:
            if is_new:
                helper.started(update)
            answers = helper.run(click, update)
        except WorkerFailed as error:
            if helper is not self._helper:
                raise StudioError("The models were unloaded meanwhile. Click again.") from None
            if error.failure.is_loss and may_retry:  # a helper that was killed costs one more try
                return self._answer(click, update, may_retry=False)
            raise
        assert answers is not None
        return answers[0]

    def _living_helper(self) -> tuple[Workers, bool]:
        """Also whether it is new."""
        with self._helper_lock:
            if self._closed:
                raise StudioError("The server is stopping. Click again when it has started.")
            versions = local_versions(self._settings.select_model)
            if self._helper and not self._helper.dead and versions == self._helper_versions:
                return self._helper, False
            if self._helper:
                self._helper.close()
            self._helper_versions = versions
            setup = Select(self._settings.select_model)
            self._helper = Workers([setup], self._settings.hang_seconds)
            return self._helper, True

    def _restart_idle_timer(self) -> None:
        with self._helper_lock:
            if self._retirement:
                self._retirement.cancel()
            self._retirement = threading.Timer(IDLE_SECONDS, self._retire)
            self._retirement.daemon = True
            if self._helper:
                self._retirement.start()

    def _retire(self) -> None:
        with self._turn:
            if threading.current_thread() is self._retirement:  # no click has come since
                self.unload()
                self._pictures.clear()
