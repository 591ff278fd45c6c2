"""Makes control maps, and keeps the recent depth maps."""

import hashlib
import threading
from collections.abc import Callable

from cachetools import LRUCache
from PIL import Image

from shardstudio.checkpoints.hub.sources import local_versions
from shardstudio.engine.fleet.processes import ignore
from shardstudio.engine.helpers.helper import Helper
from shardstudio.imaging.control import maps
from shardstudio.imaging.io.reading import Picture
from shardstudio.pipelines.picture_work import control_region
from shardstudio.protocol import Depth, Update
from shardstudio.requests.tasks import Control
from shardstudio.settings import Settings

_KEPT = 4


class ControlMaps(Helper):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.hang_seconds)
        self._usual_model = settings.depth_model
        self._kept: LRUCache[object, Image.Image] = LRUCache(_KEPT)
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
