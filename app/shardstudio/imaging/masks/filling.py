"""Fills an area of a picture from its surroundings."""

import math

import cv2
import numpy as np
from PIL import Image

_CELLS = 192  # along the area's longer side; the model adds the detail, so only colours matter
_RING = 3  # cells


def filled(rgb: Image.Image, area: np.ndarray) -> Image.Image:
    """Nothing in it depends on the pixels under ``area``. The others stay as they are."""
    covered = area.astype(np.uint8) * 255
    left, top, width, height = cv2.boundingRect(covered)
    cell = max(1, math.ceil(max(width, height) / _CELLS))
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
