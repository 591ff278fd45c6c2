"""Puts a picture with transparency on a background against which it can be seen.

Only what is visible is looked at, so colours hidden under transparency have no effect.
"""

import math

import cv2
import numpy as np
from PIL import Image, ImageChops, ImageOps, ImageStat

from shardstudio.imaging.io.reading import Picture

_ONE_COLOUR = 48  # the most by which the levels of one ink differ
_STUDIED_SIDE = 1024
_WIDEST_STROKE = 1 / 64  # of the picture's longer side
_LOST_ON_WHITE = 200  # a rim that is lighter than this shows no edge


def for_edges(picture: Picture) -> Image.Image:
    """A drawing becomes black on white, whatever its inks. A cut-out keeps a visible outline."""
    if not (alpha := _partial_alpha(picture)):
        return picture.flattened()
    if _is_drawing(picture.rgb, alpha):
        return ImageOps.invert(alpha).convert("RGB")
    is_lost = _lightness(picture.rgb, _rim(alpha)) > _LOST_ON_WHITE
    return picture.flattened("black" if is_lost else "white")


def for_tones(picture: Picture) -> Image.Image:
    """In its own colours, on white unless it is a drawing in light ink."""
    alpha = _partial_alpha(picture)
    is_light = alpha and _is_drawing(picture.rgb, alpha) and _lightness(picture.rgb, alpha) > 160
    return picture.flattened("black" if is_light else "white")


def as_map(picture: Picture) -> Image.Image:
    """A ready-made map is light on black, so a drawing in dark ink turns white."""
    alpha = _partial_alpha(picture)
    if alpha and _is_drawing(picture.rgb, alpha):
        red, green, blue = picture.rgb.split()
        value = ImageChops.lighter(red, ImageChops.lighter(green, blue))  # a pose has pure blue
        if ImageStat.Stat(value, _solid(alpha)).median[0] < 100:
            return alpha.convert("RGB")
    return picture.flattened("black")


def _partial_alpha(picture: Picture) -> Image.Image | None:
    """Stretched to reach 255. None if it is the same everywhere, and so shows no shape."""
    if picture.alpha is None:
        return None
    least, most = ImageStat.Stat(picture.alpha).extrema[0]
    if most - least < most / 2 or not most:
        return None
    return picture.alpha.point(lambda level: round(level * 255 / most))


def _solid(alpha: Image.Image) -> Image.Image:
    return alpha.point(lambda level: 255 if level >= 128 else 0)


def _lightness(rgb: Image.Image, alpha: Image.Image) -> float:
    return ImageStat.Stat(rgb.convert("L"), _solid(alpha)).mean[0]


def _is_drawing(rgb: Image.Image, alpha: Image.Image) -> bool:
    """Its shape is all there is to it: it has one colour, or is made of strokes."""
    solid = _solid(alpha)
    if all(most - least <= _ONE_COLOUR for least, most in ImageStat.Stat(rgb, solid).extrema):
        return True
    shape = np.asarray(solid.reduce(math.ceil(max(solid.size) / _STUDIED_SIDE)))
    side = max(5, round(max(shape.shape) * _WIDEST_STROKE))
    areas = cv2.morphologyEx(shape, cv2.MORPH_OPEN, np.ones((side, side), np.uint8))
    return bool(areas.sum() < 0.1 * shape.sum())


def _rim(alpha: Image.Image) -> Image.Image:
    """The outermost visible pixels, as deep as still shows once the picture is reduced."""
    shape = np.asarray(_solid(alpha))
    side = 1 + 2 * max(2, min(20, max(alpha.size) // 256))
    return Image.fromarray(shape - cv2.erode(shape, np.ones((side, side), np.uint8)))
