"""The helpers that run small models: those for depth and pose maps, and Segment Anything."""

import functools
import hashlib
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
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
from shardstudio.imaging.control.poses import pose_map
from shardstudio.imaging.io.reading import Picture
from shardstudio.imaging.masks.outlines import Outline, Point, reduced
from shardstudio.pipelines.picture_work import control_region
from shardstudio.protocol import KEPT_PICTURES, Click, Depth, Poses, Select, Setup, Update
from shardstudio.requests.options import PictureSource
from shardstudio.requests.rendering import MAP_MODELS
from shardstudio.requests.tasks import Steering
from shardstudio.settings import Settings

_KEPT_MAPS = 4
_SETUPS: dict[str, Callable[..., Setup]] = {"depth": Depth, "pose": Poses}
MAX_CLICKS = 4  # being answered or waiting, of all visitors together
_IDLE_SECONDS = 300


class ControlMaps:
    """Makes control maps, and keeps the recent ones that took a model."""

    def __init__(self, settings: Settings) -> None:
        self._usual_models = settings.map_models
        # They hold no card, and a batch may need them only once a minute.
        idle_seconds = None if settings.unload_after is None else _IDLE_SECONDS
        self._helpers = {name: Helper(settings.hang_seconds, idle_seconds) for name in MAP_MODELS}
        self._kept: LRUCache[object, Image.Image] = LRUCache(_KEPT_MAPS)
        self._keeping = threading.Lock()

    def make(
        self,
        picture: Picture | PictureSource,
        control: Steering,
        size: maps.Size,
        fit: str,
        update: Callable[[Update], None] = ignore,
    ) -> Image.Image:
        return self.of_region(control_region(picture, control, size, fit), control, size, update)

    def of_region(
        self,
        region: Image.Image,
        control: Steering,
        size: maps.Size,
        update: Callable[[Update], None] = ignore,
        models: Mapping[str, str] | None = None,
    ) -> Image.Image:
        """``models`` are a job's own, by kind, in place of the server's."""
        name = control.preprocess or "none"
        if name not in MAP_MODELS:
            made = maps.simple_map(region, name, (control.canny_low, control.canny_high))
            return maps.padded(made, size)
        setup, versions = self._setup(name, models or {})
        key = hashlib.sha256(region.tobytes()).digest(), region.size, size, setup, versions
        with self._keeping:
            if key not in self._kept:
                answer = self._helpers[name].call(setup, region, update, versions)
                made = _pose_map(answer, region.size, size) if name == "pose" else answer
                self._kept[key] = maps.padded(made, size)
            return self._kept[key]

    def start(self, models: Mapping[str, str], update: Callable[[Update], None]) -> None:
        """Downloads them, if need be."""
        for name, kinds in MAP_MODELS.items():
            if models.keys() >= set(kinds):
                setup, versions = self._setup(name, models)
                self._helpers[name].call(setup, None, update, versions)

    def unload(self) -> None:
        for helper in self._helpers.values():
            helper.unload()

    def close(self) -> None:
        for helper in self._helpers.values():
            helper.close()

    def _setup(self, name: str, models: Mapping[str, str]) -> tuple[Setup, object]:
        """With the versions of its files."""
        own = [models.get(kind, self._usual_models[kind]) for kind in MAP_MODELS[name]]
        return _SETUPS[name](*own), tuple(map(local_versions, own))


def _pose_map(people: np.ndarray, seen: Size, size: Size) -> Image.Image:
    made = pose_map(people, maps.scaled_size(seen, min(size[0] / seen[0], size[1] / seen[1])))
    if not made.getbbox():
        raise BadInput(
            "Nobody was found in the picture, so it has no pose. Use one in which people can be "
            "seen. If it is a pose map already, choose Ready-made map (--preprocess none)."
        )
    return made


class Selector(Helper):
    """Click to select. Its helper stays while it is being used."""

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
