"""Generated recolouring tasks and the instructions that ask for them. Needs no torch."""

from dataclasses import dataclass, replace
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from training.captions import COLOURS, SHAPES, varied_instruction
from training.scenes import MIN_CONTRAST, SIZE, Mask, Picture, blank, contrast, coverage, paint


@dataclass(frozen=True)
class Edit:
    """An editing task: give `subject` the colour `colour`, and leave the rest."""

    covers: dict[str, NDArray]  # by shape, as `coverage` gives them
    colours: dict[str, str]  # by part: each shape, and "background"
    subject: str  # a part, or "shapes" for every shape
    colour: str

    @property
    def prompt(self) -> str:
        return f"make the {self.subject} {self.colour}"

    @property
    def picture(self) -> Picture:
        return self._draw(self.colours)

    @property
    def solved(self) -> Picture:
        return self._draw(self.solved_colours)

    @property
    def named(self) -> list[str]:
        """The parts that must change."""
        return list(self.covers) if self.subject == "shapes" else [self.subject]

    @property
    def solved_colours(self) -> dict[str, str]:
        return self.colours | dict.fromkeys(self.named, self.colour)

    @property
    def regions(self) -> dict[str, Mask]:
        shapes = {shape: cover > 0.5 for shape, cover in self.covers.items()}
        return shapes | {"background": ~np.logical_or.reduce(list(shapes.values()))}

    @property
    def mask(self) -> Mask:
        return np.logical_or.reduce([self.regions[part] for part in self.named])

    def undo(self) -> "Edit | None":
        """The edit that leads back, if one instruction can say it."""
        before = {self.colours[part] for part in self.named}
        if len(before) > 1:
            return None
        return replace(self, colours=self.solved_colours, colour=before.pop())

    def varied_prompt(self, rng: Random) -> str:
        return varied_instruction(self.subject, self.colour, rng)

    def _draw(self, colours: dict[str, str]) -> Picture:
        picture = blank(COLOURS[colours["background"]])
        for shape, cover in self.covers.items():
            picture = paint(picture, cover, COLOURS[colours[shape]])
        return picture


def random_edit(rng: Random) -> Edit:
    covers = _random_covers(rng, rng.choices([1, 2], weights=[1, 6])[0])
    background = rng.choice(list(COLOURS))
    visible = _visible_beside([background])
    colours = dict(zip(covers, rng.sample(visible, len(covers)), strict=True))
    shape = rng.choice(list(covers))
    subject = rng.choices([shape, "background", "shapes"], weights=[4, 1, 1])[0]
    if subject == "background":
        choices = [name for name in _visible_beside(list(colours.values())) if name != background]
    else:
        taken = [colours[shape]] if subject == shape else list(colours.values())
        choices = [name for name in visible if name not in taken]
    return Edit(covers, colours | {"background": background}, subject, rng.choice(choices))


def unseen_edits(count: int = 200) -> list[Edit]:
    """The edits that are scored. No training stage uses these seeds."""
    return [random_edit(Random(f"unseen edit {index}")) for index in range(count)]


def _random_covers(rng: Random, count: int) -> dict[str, NDArray]:
    """Shapes of different kinds that do not touch."""
    shapes = rng.sample(SHAPES, count)
    while True:
        covers = {shape: _random_cover(rng, shape, 29 if count == 1 else 21) for shape in shapes}
        grown = [cv2.dilate(cover, np.ones((3, 3), np.uint8)) > 0 for cover in covers.values()]
        if np.sum(grown, axis=0).max() == 1:
            return covers


def _random_cover(rng: Random, shape: str, max_radius: float) -> NDArray:
    radius = rng.uniform(12, max_radius)
    x, y = (rng.uniform(radius, SIZE - radius) for _ in range(2))
    return coverage(shape, x, y, radius, rng.choice([0, rng.uniform(-0.2, 0.2)]))


def _visible_beside(others: list[str]) -> list[str]:
    return [
        name for name in COLOURS if all(contrast(name, other) >= MIN_CONTRAST for other in others)
    ]
