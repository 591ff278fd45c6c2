"""Works from an area's surroundings: fills it, or takes out the drift that would show as a seam."""

import math

import cv2
import numpy as np
from PIL import Image

_FILL_CELLS = 192  # along the area's longer side; the model adds the detail, so only colours matter
_RING = 3  # cells
_SEAM_CELLS = (
    128  # along the longer side; a cell's mean is free of the model's changes to fine detail
)
_LEAST_CONTRAST = 8  # levels; flatter surroundings say little about a change of it
_MOST_GAIN = 0.25
_LEAST_OUTLIER = 8  # levels


def filled(rgb: Image.Image, area: np.ndarray) -> Image.Image:
    """Nothing in it depends on the pixels under ``area``. The others stay as they are."""
    covered = area.astype(np.uint8) * 255
    left, top, width, height = cv2.boundingRect(covered)
    cell = max(1, math.ceil(max(width, height) / _FILL_CELLS))
    margin = (_RING + 1) * cell
    right, bottom = min(rgb.width, left + width + margin), min(rgb.height, top + height + margin)
    box = max(0, left - margin), max(0, top - margin), right, bottom
    mask = Image.fromarray(covered).crop(box)
    fill = Image.new("RGB", (1, 1), "gray")  # if there are no surroundings
    part = 0.0, 0.0, 1.0, 1.0
    if (ring := ring_round(mask, cell)).any():
        colours = spread(np.asarray(rgb.reduce(cell, box), float), ring)
        fill = Image.fromarray(colours.round().clip(0, 255).astype(np.uint8))
        part = 0, 0, mask.width / cell, mask.height / cell
    result = rgb.copy()
    result.paste(fill.resize(mask.size, Image.Resampling.BILINEAR, part), box, mask)
    return result


def ring_round(mask: Image.Image, cell: int) -> np.ndarray:
    """Of a grid of squares, ``cell`` pixels wide, those just outside all that the mask touches."""
    inside = (np.asarray(mask.convert("F").reduce(cell)) > 0).astype(np.uint8)
    return cv2.dilate(inside, np.ones((2 * _RING + 1,) * 2, np.uint8)) > inside


def spread(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Everywhere, a mean of the known values in which the nearest weigh most.

    cv2.inpaint leaves sharp creases where its fronts meet, which a model would take for shapes.
    """
    height, width = known.shape
    rows, columns = np.ogrid[1 - height : height, 1 - width : width]
    kernel = (rows**2 + columns**2 + 1.0) ** -1.5  # as a membrane follows a straight edge
    weighted = np.dstack([values * known[..., None], known])
    sums = cv2.filter2D(weighted, -1, kernel, borderType=cv2.BORDER_CONSTANT)
    return sums[..., :3] / sums[..., 3:]


def holes(alpha: np.ndarray, area: np.ndarray) -> np.ndarray:
    """Each stretch of transparency that ``area`` covers, though it may miss a soft rim."""
    count, labels = cv2.connectedComponents((alpha < 240).astype(np.uint8))
    is_hole = np.zeros(count, bool)
    is_hole[labels[area]] = True
    is_hole[labels[(alpha < 128) & ~area]] = False
    is_hole[0] = False  # the label of all that is opaque
    return is_hole[labels]


def matched(drawn: Image.Image, original: Image.Image, mask: Image.Image) -> Image.Image:
    """All have one size. Outside the mask the model should have given the original back.

    Only how it failed to is corrected, so a new colour inside stays as new as it was.
    """
    cell = math.ceil(max(drawn.size) / _SEAM_CELLS)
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
