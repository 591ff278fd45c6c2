"""Soft-edge and line-art maps: white lines on black, made by filters and not by a model."""

import cv2
import numpy as np

_USUAL_SIDE = 1024  # the widths below are for a picture of this side
_MAX_PIXELS = 1_300_000  # a larger picture is reduced, as the filters take memory


def line_art(picture: np.ndarray) -> np.ndarray:
    """A drawing's strokes, each once. Of a photo, the dark side of each edge."""
    pixels, unit = _reduced(picture)
    strokes, rest = _strokes_and_rest(pixels, 10 * unit)
    shadows = _shadows(_smoothed(rest, unit), 3 * unit)
    lines = np.maximum(strokes, _stretched(shadows, faint=2, least_full=14, full_at=70))
    return _finished(lines, unit, picture)


def soft_edges(picture: np.ndarray) -> np.ndarray:
    """Outlines a few pixels wide, as bright as they are strong, with fine dark lines over them."""
    pixels, unit = _reduced(picture)
    # A stroke has two edges, so strokes are taken out first and drawn once.
    strokes, rest = _strokes_and_rest(pixels, 6 * unit)
    rest = _smoothed(rest, unit)
    coarse = _closed(rest, 2 * unit)
    edges = _stretched(_ridges(coarse, 1.5 * unit), faint=6, least_full=40)
    lines = np.maximum.reduce([strokes, _ink(rest, coarse), cv2.dilate(edges, _disc(unit))])
    soft = cv2.GaussianBlur(lines, (0, 0), unit)
    return _finished(_stretched(soft, faint=0, least_full=0.5), unit, picture)


def _reduced(picture: np.ndarray) -> tuple[np.ndarray, float]:
    """Also the width of a fine line in it."""
    height, width = picture.shape[:2]
    scale = min(1, (_MAX_PIXELS / (width * height)) ** 0.5)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    unit = max(0.7, (size[0] * size[1]) ** 0.5 / _USUAL_SIDE)
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA), unit


def _strokes_and_rest(pixels: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The strokes on blank paper, up to twice ``reach`` wide, and the picture without them."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.int16)
    from_paper = gray - int(np.median(gray))
    is_paper = np.abs(from_paper) < 12
    if is_paper.mean() < 0.6:  # a photo
        return np.zeros(gray.shape, np.float32), pixels
    if from_paper.mean() > 0:  # chalk on a board
        pixels = 255 - pixels
    paper = np.median(pixels[is_paper], axis=0)
    closed = _closed(pixels, reach)
    rest = np.where((closed > paper - 32).all(axis=2, keepdims=True), closed, pixels)
    return _ink(pixels, rest), rest


def _smoothed(pixels: np.ndarray, unit: float) -> np.ndarray:
    """Without grain and fine texture, and with its edges."""
    for _ in range(2):
        pixels = cv2.bilateralFilter(pixels, 7, 40, 2 * unit)
    return pixels


def _disc(radius: float) -> np.ndarray:
    side = 2 * max(1, round(radius)) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))


def _closed(pixels: np.ndarray, reach: float) -> np.ndarray:
    """Without dark lines up to twice ``reach`` wide."""
    return cv2.morphologyEx(pixels, cv2.MORPH_CLOSE, _disc(reach))


def _ink(pixels: np.ndarray, closed: np.ndarray) -> np.ndarray:
    """The lines that closing took out."""
    return _stretched(cv2.subtract(closed, pixels).max(axis=2), faint=10, least_full=60)


def _shadows(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """How much darker than its surroundings each pixel is."""
    values = pixels.astype(np.float32)
    return (cv2.GaussianBlur(values, (0, 0), sigma) - values).max(axis=2).clip(0)


def _ridges(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """About the height of each step in colour, along its middle."""
    blurred = cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), sigma)
    across, down = (cv2.Sobel(blurred, -1, *way) * sigma for way in ((1, 0), (0, 1)))
    middles = cv2.Canny(across.astype(np.int16), down.astype(np.int16), 20, 50, L2gradient=True)
    return np.hypot(across, down).max(axis=2) / 3 * (middles > 0)


def _stretched(lines: np.ndarray, faint: float, least_full: float, full_at: int = 85) -> np.ndarray:
    """From 0 to 1, whatever the picture's contrast. Noise alone is not stretched.

    ``full_at`` is the percentile of the lines that reaches 1.
    """
    present = lines[lines > faint]
    full = max(least_full, float(np.percentile(present, full_at))) if present.size else least_full
    return ((lines.astype(np.float32) - faint) / (full - faint)).clip(0, 1)


def _finished(lines: np.ndarray, unit: float, picture: np.ndarray) -> np.ndarray:
    """In 8 bits and at the picture's size, without faint specks."""
    _, labels = cv2.connectedComponents((lines > 0.08).astype(np.uint8))
    is_kept = np.bincount(labels.ravel(), weights=lines.ravel()) >= 8 * unit**2
    is_kept[0] = False
    levels = (255 * lines * is_kept[labels]).round().astype(np.uint8)
    return cv2.resize(levels, picture.shape[1::-1], interpolation=cv2.INTER_LINEAR)
