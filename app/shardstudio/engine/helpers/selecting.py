"""Click to select: keeps the helper that runs Segment Anything, while it is being used."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from shardstudio.checkpoints.files.versions import Version, version_of
from shardstudio.checkpoints.hub.sources import local_versions
from shardstudio.engine.fleet.processes import ignore
from shardstudio.engine.helpers.helper import Helper
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Progress
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.masks.outlines import Outline, Point, reduced
from shardstudio.protocol import KEPT_PICTURES, Click, Select, Update
from shardstudio.settings import Settings

MAX_CLICKS = 4  # being answered or waiting, of all visitors together
_IDLE_SECONDS = 300


class Selector(Helper):
    remedy = "Click again"

    def __init__(self, settings: Settings, pool: PicturePool) -> None:
        super().__init__(settings.hang_seconds, _IDLE_SECONDS)
        self._model, self._pool = settings.select_model, pool
        self._places = threading.Semaphore(MAX_CLICKS)
        self._turn = threading.Lock()
        self._reduced = functools.lru_cache(KEPT_PICTURES)(self._read_reduced)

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
                if not self.is_running:
                    update(Progress("Starting Segment Anything"))
                return self.call(Select(self._model), click, update, local_versions(self._model))
        finally:
            self._places.release()

    def unload(self) -> None:
        super().unload()
        self._reduced.cache_clear()

    def _click(self, path: Path, point: Point) -> Click:
        self._pool.size(path)  # first, as it explains a file that is not there
        picture, (width, height) = self._reduced(path, version_of(path.stat()))
        if not (0 <= point[0] <= width and 0 <= point[1] <= height):
            raise BadInput("That point is outside the picture. Click on the object to select.")
        return Click(picture, point, (width, height))

    def _read_reduced(self, path: Path, version: Version) -> tuple[Image.Image, Size]:
        return self._pool.read(reduced, path)
