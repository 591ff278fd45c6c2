"""Scores for pictures drawn by the demo models. Needs neither torch nor diffusers."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from training.captions import COLOURS
from training.edits import Edit
from training.scenes import Mask, Repaint, Scene

_PALETTE = np.array(list(COLOURS.values()), dtype=np.float32)


def colour_in(picture: ArrayLike, region: Mask) -> str:
    """The known colour that most pixels of `region` are nearest to."""
    votes = np.bincount(_distances(np.asarray(picture)[region]).argmin(axis=-1))
    return list(COLOURS)[votes.argmax()]


def region_of(picture: ArrayLike, colour: str, background: str) -> Mask:
    """The pixels that are nearer to `colour` than to `background`."""
    distances, names = _distances(picture), list(COLOURS)
    return distances[..., names.index(colour)] < distances[..., names.index(background)]


def shape_iou(picture: ArrayLike, scene: Scene) -> float:
    """Overlap of what was drawn for `scene.prompt` with the shapes that gave the edges."""
    drawn = region_of(picture, scene.colour, scene.background)
    return float((drawn & scene.region).sum() / (drawn | scene.region).sum())


def has_colour(picture: ArrayLike, scene: Scene) -> bool:
    return colour_in(picture, scene.region) == scene.colour


def has_background(picture: ArrayLike, scene: Scene) -> bool:
    return colour_in(picture, ~scene.region) == scene.background


def is_repainted(picture: ArrayLike, task: Repaint) -> bool:
    return colour_in(picture, task.mask) == task.colour


def is_recoloured(picture: ArrayLike, task: Edit) -> bool:
    """Whether every part that the prompt names has the prompted colour."""
    return all(colour_in(picture, task.regions[part]) == task.colour for part in task.named)


def recoloured_share(picture: ArrayLike, task: Edit) -> float:
    """The share of named pixels with the prompted colour. Unlike a vote, it shows blotches."""
    nearest = _distances(np.asarray(picture)[task.mask]).argmin(axis=-1)
    return float((nearest == list(COLOURS).index(task.colour)).mean())


def keeps_the_rest(picture: ArrayLike, task: Edit) -> bool:
    """Whether every part that the prompt does not name has the colour it had."""
    others = (part for part in task.colours if part not in task.named)
    return all(colour_in(picture, task.regions[part]) == task.colours[part] for part in others)


def is_edited(picture: ArrayLike, task: Edit) -> bool:
    return is_recoloured(picture, task) and keeps_the_rest(picture, task)


def change_outside(picture: ArrayLike, task: Repaint | Edit) -> float:
    """Mean absolute change of the unmasked pixels, in levels out of 255."""
    return float(np.abs(_rgb(picture) - task.picture)[~task.mask].mean())


def _distances(picture: ArrayLike) -> NDArray[np.float32]:
    return np.linalg.norm(_rgb(picture)[..., None, :] - _PALETTE, axis=-1)


def _rgb(picture: ArrayLike) -> NDArray[np.float32]:
    return np.asarray(picture, dtype=np.float32)[..., :3]
