"""The helpers that run small models: Depth Anything for control maps, and Segment Anything."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path

from cachetools import LRUCache
from PIL import Image

from shardstudio.checkpoints.hub.sources import Version, local_versions, version_of
from shardstudio.engine.fleet.processes import ignore
from shardstudio.engine.helpers import Helper
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.errors import BadInput, StudioError
from shardstudio.events import Progress
from shardstudio.imaging.control import maps
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import Picture
from shardstudio.imaging.masks.outlines import Outline, Point, reduced
from shardstudio.pipelines.picture_work import control_region
from shardstudio.protocol import KEPT_PICTURES, Click, Depth, Select, Update
from shardstudio.requests.tasks import Control
from shardstudio.settings import Settings

_KEPT_MAPS = 4
MAX_CLICKS = 4  # being answered or waiting, of all visitors together
_SELECTOR_IDLE_SECONDS = 300


class ControlMaps(Helper):
    """Makes control maps, and keeps the recent depth maps."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.hang_seconds)
        self._usual_model = settings.depth_model
        self._kept: LRUCache[object, Image.Image] = LRUCache(_KEPT_MAPS)
        self._keeping = threading.Lock()

    def make(
        self,
        picture: Picture,
        control: Control,
        size: maps.Size,
        fit: str,
        update: Callable[[Update], None] = ignore,
    ) -> Image.Image:
        return self.of_region(control_region(picture, control, size, fit), control, size, update)

    def of_region(
        self,
        region: Image.Image,
        control: Control,
        size: maps.Size,
        update: Callable[[Update], None] = ignore,
        depth_model: str | None = None,
    ) -> Image.Image:
        """``depth_model`` is a job's own, in place of the server's."""
        if control.preprocess != "depth":
            thresholds = control.canny_low, control.canny_high
            made = maps.simple_map(region, control.preprocess or "none", thresholds)
            return maps.padded(made, size)
        model = depth_model or self._usual_model
        versions = local_versions(model)
        key = hashlib.sha256(region.tobytes()).digest(), region.size, size, model, versions
        with self._keeping:
            if key not in self._kept:
                depth = self.call(Depth(model), region, update, versions)
                self._kept[key] = maps.padded(depth, size)
            return self._kept[key]

    def start(self, depth_model: str, update: Callable[[Update], None]) -> None:
        """Downloads it, if need be."""
        self.call(Depth(depth_model), None, update, local_versions(depth_model))


class Selector(Helper):
    """Click to select. Its helper stays while it is being used."""

    remedy = "Click again"

    def __init__(self, settings: Settings, pool: PicturePool) -> None:
        super().__init__(settings.hang_seconds, _SELECTOR_IDLE_SECONDS)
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
