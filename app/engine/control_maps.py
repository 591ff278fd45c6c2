"""Makes control maps, and keeps the recent ones."""

import hashlib
import threading
from collections.abc import Callable

from cachetools import LRUCache
from PIL import Image

from app.engine.processes import Workers, ignore
from app.imaging import control as maps
from app.imaging.reading import Picture
from app.protocol import Depth, Update
from app.requests import Control
from app.settings import Settings

_KEPT = 8


class ControlMaps:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._kept: LRUCache[object, Image.Image] = LRUCache(_KEPT)
        self._depth: Workers | None = None
        self._lock, self._depth_lock = threading.Lock(), threading.Lock()

    def make(
        self,
        picture: Picture,
        control: Control,
        size: maps.Size,
        fit: str,
        update: Callable[[Update], None] = ignore,
    ) -> Image.Image:
        preprocess, thresholds = (
            control.preprocess or "none",
            (control.canny_low, control.canny_high),
        )
        image = picture.flattened("black" if preprocess == "none" else "white")
        key = (
            hashlib.sha256(image.tobytes()).digest(),
            image.size,
            preprocess,
            thresholds,
            size,
            fit,
        )
        with self._lock:
            made = self._kept.get(key)
        if made is None:
            region = maps.fitted_region(image, size, fit)
            made = (
                self._depth_map(region, update)
                if preprocess == "depth"
                else maps.simple_map(region, preprocess, thresholds)
            )
            made = maps.padded(made, size)
            with self._lock:
                self._kept[key] = made
        return made

    def close(self) -> None:
        if self._depth:
            self._depth.close()

    def _depth_map(self, image: Image.Image, update: Callable[[Update], None]) -> Image.Image:
        with self._depth_lock:
            if self._depth is None or self._depth.dead:
                self.close()
                self._depth = Workers(
                    [Depth(self._settings.depth_model)], self._settings.hang_seconds
                )
                self._depth.started(update)
            answers = self._depth.run(image, update)
        assert answers is not None
        return answers[0]
