"""Makes control maps, and keeps the recent depth maps."""

import hashlib
import threading
from collections.abc import Callable

from cachetools import LRUCache
from PIL import Image

from shardstudio.checkpoints.hub.sources import local_versions
from shardstudio.engine.fleet.processes import Workers, ignore
from shardstudio.imaging.control import maps as maps
from shardstudio.imaging.io.reading import Picture
from shardstudio.pipelines.picture_work import control_region
from shardstudio.protocol import Depth, Update
from shardstudio.requests.tasks import Control
from shardstudio.settings import Settings

_KEPT = 4


class ControlMaps:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._kept: LRUCache[object, Image.Image] = LRUCache(_KEPT)
        self._depth: Workers | None = None
        self._depth_versions: object = ()  # the model that it has loaded, and its files
        self._depth_lock = threading.RLock()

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
        model = depth_model or self._settings.depth_model
        versions = model, local_versions(model)
        key = hashlib.sha256(region.tobytes()).digest(), region.size, size, versions
        with self._depth_lock:
            if key not in self._kept:
                answers = self.depth_model(model, update).run(region, update)
                assert answers is not None
                self._kept[key] = maps.padded(answers[0], size)
            return self._kept[key]

    def depth_model(self, model: str, update: Callable[[Update], None] = ignore) -> Workers:
        """Downloaded and started, if need be."""
        with self._depth_lock:
            versions = model, local_versions(model)
            if self._depth is None or self._depth.dead or versions != self._depth_versions:
                self.close()
                self._depth_versions = versions
                self._depth = Workers([Depth(model)], self._settings.hang_seconds)
                self._depth.started(update)
            return self._depth

    def close(self) -> None:
        if self._depth:
            self._depth.close()
