"""Takes out the drift of colour that would show as a seam round a repainted area."""

import math

import cv2
import numpy as np
from PIL import Image

from shardstudio.imaging.masks.filling import ring_round, spread

_CELLS = 128  # along the longer side; a cell's mean is free of the model's changes to fine detail
_LEAST_CONTRAST = 8  # levels; flatter surroundings say little about a change of it
_MOST_GAIN = 0.25
_LEAST_OUTLIER = 8  # levels


def matched(drawn: Image.Image, original: Image.Image, mask: Image.Image) -> Image.Image:
    """All have one size. Outside the mask the model should have given the original back.

    Only how it failed to is corrected, so a new colour inside stays as new as it was.
    """
    cell = math.ceil(max(drawn.size) / _CELLS)
    ring = ring_round(mask, cell)
    if not ring.any():
        return drawn
    before, after = _means(original, cell), _means(drawn, cell)
    # Where the new object reaches over the mask's edge, the difference is no drift.
    ring[ring] = _is_usual(before[ring] - after[ring])
    gain = _gain(after, before, ring)
    offsets = spread(before - after * gain, ring).astype(np.float32)
    field = cv2.resize(offsets, None, fx=cell, fy=cell, interpolation=cv2.INTER_LINEAR)
    pixels = np.asarray(drawn) * gain.astype(np.float32) + field[: drawn.height, : drawn.width]
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def _means(image: Image.Image, cell: int) -> np.ndarray:
    bands = [np.asarray(band.convert("F").reduce(cell), float) for band in image.split()]
    return np.stack(bands, axis=2)


def _is_usual(drifts: np.ndarray) -> np.ndarray:
    gaps = np.abs(drifts - np.median(drifts, axis=0)).max(axis=1)
    return gaps <= max(_LEAST_OUTLIER, 4 * np.median(gaps))


def _gain(after: np.ndarray, before: np.ndarray, ring: np.ndarray) -> np.ndarray:
    """For each channel, the change of contrast that fits best.

    What a slope across the picture explains is left out, or an uneven cast would pass for one.
    """
    places = np.column_stack([*np.nonzero(ring), np.ones(ring.sum())])
    tones, drifts = (
        values - places @ np.linalg.lstsq(places, values)[0]
        for values in (after[ring], (before - after)[ring])
    )
    slope = (tones * drifts).mean(axis=0) / ((tones**2).mean(axis=0) + _LEAST_CONTRAST**2)
    return 1 + slope.clip(-_MOST_GAIN, _MOST_GAIN)
