"""Tells which part of a mask file is meant. docs/pictures.md has the rules as a table."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

_SAMPLES = 10_000
_SAME = 8  # colours this close count as one, since lossy formats shift them
_MOST_BRUSHES = 8
_SPECK = 0.001  # of the pixels
_INVERT = "If you meant the rest, switch Invert."
_NOT_PLAIN = (
    "The mask has many grays or colours, so all that is at least half as bright as white is taken "
    "as the area. Give a mask that is white on black, if that is not what you meant."
)
_DIM = "The mask is very dark, so all that is not black is taken as the area."
_WHITE = (
    "The mask is white on black and also has transparency. Its white part is taken as the area, "
    "and what is transparent counts as black."
)
_ERASED = f"The mask is taken as a picture with the area erased from it. {_INVERT}"
_PAINTED = f"The mask is taken as paint on transparency, so its paint is the area. {_INVERT}"


class Mask(NamedTuple):
    area: np.ndarray  # True where to repaint
    notice: str | None = None  # how it was read, where that was a judgement


def mask_of(rgb: Image.Image, alpha: Image.Image | None) -> Mask:
    red, green, blue = rgb.split()
    # The strongest channel, so that a red brush counts as well.
    brightness = np.asarray(ImageChops.lighter(ImageChops.lighter(red, green), blue))
    if alpha is None:
        return _opaque(brightness)
    opacity = np.asarray(alpha)
    least, most = int(opacity.min()), int(opacity.max())
    if most == 0:
        return Mask(opacity > 0)
    if most - least <= most // 32:
        return _opaque(brightness)
    # A half-opaque brush or eraser counts in full, and a lossy format's noise does not.
    noise = (most - least) // 32
    painted, erased = opacity > least + noise, opacity < most - noise
    solid = opacity > most // 2  # fainter pixels have lost their colour to rounding
    colours = _sample(np.asarray(rgb), solid)
    is_one_colour = _colour_count(colours, _SAME, 0.98) == 1
    is_photo = not is_one_colour and _colour_count(colours, 1, 0.9) > _MOST_BRUSHES
    is_white_on_black = _is_white_on_black(colours)
    if least <= _SAME and painted.mean() < 0.5 and not is_photo:
        return Mask(painted, None if is_one_colour and not is_white_on_black else _PAINTED)
    typical = np.median(colours, axis=0)
    is_white, is_black = typical.min() >= 255 - _SAME, typical.max() <= _SAME
    has_hole = most == 255 and _share_of_border(erased) < 0.25
    is_page = is_white and has_hole and erased.mean() > _SPECK  # with black print
    if is_white_on_black and not is_page:
        return Mask(solid & (brightness >= 128), _WHITE)
    if is_photo or (most == 255 and not is_one_colour) or (is_black and has_hole):
        return Mask(erased, _ERASED)
    return Mask(painted, None if is_white and is_one_colour else _PAINTED)


def _opaque(brightness: np.ndarray) -> Mask:
    most = brightness.max()
    if 0 < most < 128:  # such as the zeros and ones of a segmentation tool
        area = brightness == most
        if brightness.min() == 0 and np.array_equal(area, brightness > 0):
            return Mask(area, _DIM)
    some = brightness[::3, ::3]
    is_plain = ((some > 32) & (some < int(most) - 32)).mean() < 0.25
    return Mask(brightness >= 128, None if is_plain else _NOT_PLAIN)


def _sample(pixels: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Some of those pixels, and always the brightest, as a white spot may be small."""
    chosen = pixels[where]
    picks = np.random.default_rng(0).integers(len(chosen), size=min(len(chosen) * 4, _SAMPLES))
    return chosen[[*picks, chosen.argmax() // 3]].astype(np.int16)


def _colour_count(colours: np.ndarray, same: int, share: float) -> int:
    """How many make up that share of them. It stops after ``_MOST_BRUSHES``."""
    left, count = colours, 0
    while len(left) > (1 - share) * len(colours) and count <= _MOST_BRUSHES:
        values, counts = np.unique(left, axis=0, return_counts=True)
        left = left[np.abs(left - values[counts.argmax()]).max(axis=1) > same]
        count += 1
    return count


def _is_white_on_black(colours: np.ndarray) -> bool:
    """One bright colour on black, or white that fades into black."""
    brightness = colours.max(axis=1)
    is_black, is_bright = brightness <= _SAME, brightness >= 128
    if is_black.mean() < 0.01 or not is_bright.any():
        return False
    if is_black[~is_bright].mean() > 0.9 and _colour_count(colours[is_bright], _SAME, 0.9) == 1:
        return True
    is_gray = (np.ptp(colours, axis=1) <= _SAME).mean() > 0.99
    return bool(is_gray and (is_black | (brightness >= 255 - _SAME)).mean() > 0.6)


def _share_of_border(area: np.ndarray) -> float:
    return float(np.concatenate([area[0], area[-1], area[:, 0], area[:, -1]]).mean())
