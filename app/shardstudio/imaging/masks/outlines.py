"""Turns what Segment Anything says of a click into clean outlines on the photo."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from shardstudio.imaging.control.maps import Size, scaled_size
from shardstudio.imaging.io import backdrops
from shardstudio.imaging.io.reading import read_picture

Point = tuple[float, float]
Outline = list[list[Point]]  # closed rings, filled by the even-odd rule

MAX_POINTS = 1500
SEEN_SIDE = 1024  # of what the model sees, and of the grid that outlines are traced on
_SURE_SCORE, _SURE_FIRMNESS = 0.8, 0.9
_EVERYTHING = 0.9  # of the photo: nobody clicks to select that
_SPECK = 0.04  # an island below this share of the largest is dropped
_PINHOLE = 0.01  # a hole below this share of the object is filled
_MAX_RINGS = 60
_SAME = 0.9  # two masks that overlap by more than this are one candidate
_MARGIN = 2  # in grid pixels: the model's masks are a quarter as fine, and cut into an edge


def size_with_side(size: Size, side: int) -> Size:
    """The same shape, with a longer side of this length."""
    return scaled_size(size, side / max(size))


def reduced(path: Path) -> tuple[Image.Image, Size]:
    """The photo as the model should see it, and its own upright size."""
    photo = backdrops.for_edges(read_picture(path))
    size = size_with_side(photo.size, min(SEEN_SIDE, max(photo.size)))
    return photo.resize(size, Image.Resampling.BILINEAR), photo.size


@dataclass(frozen=True)
class Guess:
    mask: np.ndarray  # over the whole photo, on the grid
    rank: tuple[bool, bool, float]  # the highest is the likeliest to be meant
    is_sure: bool

    @property
    def box(self) -> tuple[float, ...]:
        """Left, top, right and bottom, as shares of the photo's sides."""
        left, top, width, height = cv2.boundingRect(self.mask.astype(np.uint8))
        rows, columns = self.mask.shape
        return left / columns, top / rows, (left + width) / columns, (top + height) / rows


def guess(logits: np.ndarray, score: float, point: Point, size: Size) -> Guess | None:
    """None if it is empty. ``logits`` cover a photo of ``size``, and are positive inside.

    The model scores a bottle's label above the bottle, and a retoucher means the bottle. So of the
    masks that it is sure of, the largest comes first.
    """
    width, height = grid = size_with_side(size, SEEN_SIDE)
    column = min(width - 1, int(point[0] * width / size[0]))
    row = min(height - 1, int(point[1] * height / size[1]))
    values = cv2.resize(logits, grid, interpolation=cv2.INTER_LINEAR)
    if not (values > 0).any():
        return None
    mask = _cleaned(values > 0, row, column)
    area = float(mask.mean())
    firmness = float((values > 1).sum() / (values > -1).sum())  # low where its edge is vague
    is_sure = score >= _SURE_SCORE and firmness >= _SURE_FIRMNESS
    is_plausible = bool(mask[row, column]) and area < _EVERYTHING
    return Guess(mask, (is_plausible, is_sure, area if is_sure else score * firmness), is_sure)


def candidates(guesses: Iterable[Guess], size: Size) -> list[Outline]:
    """The distinct ones, the likeliest first."""
    distinct: list[np.ndarray] = []
    for mask in (one.mask for one in sorted(guesses, key=lambda one: one.rank, reverse=True)):
        if all((mask & other).sum() <= _SAME * (mask | other).sum() for other in distinct):
            distinct.append(mask)
    return [_traced(mask, size) for mask in distinct]


def _cleaned(mask: np.ndarray, row: int, column: int) -> np.ndarray:
    """Without specks and pinholes. What was clicked stays, however small."""
    labels, areas = _islands(mask)
    is_kept = _among_largest(areas, _SPECK * areas.max())
    is_kept[labels[row, column]] = mask[row, column]
    mask = is_kept[labels]
    labels, areas = _islands(~mask)
    return ~_among_largest(areas, _PINHOLE * mask.sum())[labels]


def _islands(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's island, and the area of each. Label 0 is the rest, and counts as empty."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=4)
    areas = stats[:, cv2.CC_STAT_AREA]
    areas[0] = 0
    return labels, areas


def _among_largest(areas: np.ndarray, least: float) -> np.ndarray:
    chosen = areas >= least
    chosen[np.argsort(-areas, kind="stable")[_MAX_RINGS // 2 :]] = False
    return chosen


def _traced(mask: np.ndarray, size: Size) -> Outline:
    """A shape with too many corners is drawn more coarsely, and grown by as much."""
    tolerance = 0.75
    while True:
        rings = _rings(mask, _MARGIN + math.floor(tolerance), tolerance)
        if sum(map(len, rings)) <= MAX_POINTS:
            break
        tolerance *= 1.5
    scale = np.array(size) / mask.shape[::-1]
    return [[(x, y) for x, y in (ring * scale).round(1).tolist()] for ring in rings]


def _rings(mask: np.ndarray, margin: int, tolerance: float) -> list[np.ndarray]:
    """On the corners of pixels, so that a ring can reach the photo's very edge."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * margin + 1, 2 * margin + 1))
    grown = cv2.dilate(mask.astype(np.uint8), disc)
    corners = cv2.dilate(np.pad(grown, ((0, 1), (0, 1))), np.ones((2, 2), np.uint8))
    contours, _ = cv2.findContours(corners, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = (cv2.approxPolyDP(contour, tolerance, closed=True)[:, 0] for contour in contours)
    return [ring for ring in rings if len(ring) >= 3]
