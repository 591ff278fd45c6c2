"""Generated scenes of coloured shapes, their edge maps and inpainting masks."""

from dataclasses import dataclass
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from training.captions import COLOURS, SHAPES, Rgb, plain_caption

Picture = NDArray[np.uint8]  # height x width x RGB
Mask = NDArray[np.bool_]  # height x width

SIZE = 64
_OVERSAMPLE = 4
# Canny's upper threshold misses an outline unless some channel steps by about this much.
MIN_CONTRAST = 100


@dataclass(frozen=True)
class Scene:
    """Shapes of one colour on a plain background."""

    picture: Picture
    region: Mask
    colour: str
    shape: str  # one of SHAPES, or "shape" for a mixture or an irregular outline
    background: str

    @property
    def prompt(self) -> str:
        return plain_caption(self.colour, self.shape, self.background)


@dataclass(frozen=True)
class Repaint:
    """An inpainting task: fill `mask` in `picture` with `colour`."""

    picture: Picture
    mask: Mask
    colour: str

    @property
    def prompt(self) -> str:
        return self.colour

    @property
    def hidden(self) -> Picture:
        """What the pipeline shows the UNet: the masked area is mid-grey."""
        return paint(self.picture, self.mask, (128, 128, 128))

    @property
    def solved(self) -> Picture:
        return paint(self.picture, self.mask, COLOURS[self.colour])


def edge_map(picture: Picture) -> Picture:
    return mask_picture(cv2.Canny(picture, 100, 200) > 0)


def mask_picture(mask: Mask) -> Picture:
    return np.repeat(mask[..., None], 3, axis=2).astype(np.uint8) * np.uint8(255)


def coverage(shape: str, x: float, y: float, radius: float, turn: float = 0) -> NDArray:
    """How much of each pixel a named shape covers, from 0 to 1."""
    corners, start = {
        "circle": (48, 0.0),
        "square": (4, np.pi / 4),
        "triangle": (3, 0.0),
        "diamond": (4, 0.0),
        "star": (10, 0.0),
    }[shape]
    angles = start + np.linspace(0, 2 * np.pi, corners, endpoint=False)
    radii = np.resize([1, 0.55] if shape == "star" else [1], corners) * radius
    width = {"circle": 0.9, "diamond": 0.75}.get(shape, 1.0)
    height = 0.9 if shape == "circle" else 1.0
    return _fill(width * radii * np.sin(angles), -height * radii * np.cos(angles), x, y, turn)


def paint(picture: Picture, cover: NDArray, colour: Rgb) -> Picture:
    alpha = cover[..., None].astype(np.float32)
    return (picture * (1 - alpha) + np.array(colour, np.float32) * alpha).round().astype(np.uint8)


def blank(colour: Rgb) -> Picture:
    return np.full((SIZE, SIZE, 3), colour, dtype=np.uint8)


def random_scene(rng: Random) -> Scene:
    colour = rng.choice(list(COLOURS))
    background = rng.choice([name for name in COLOURS if contrast(name, colour) >= MIN_CONTRAST])
    count = rng.choices([1, 2, 3], weights=[6, 3, 1])[0]
    cover, shapes = np.zeros((SIZE, SIZE), np.float32), []
    for _ in range(20 * count):
        shape, added = _random_shape(
            rng, rng.uniform(13, 28) if count == 1 else rng.uniform(10, 19)
        )
        # A gap keeps each outline closed, so that its inside is never in doubt.
        if (cv2.dilate(cover, np.ones((7, 7), np.uint8)) * added).any():
            continue
        cover += added
        shapes.append(shape)
        if len(shapes) == count:
            break
    picture = paint(blank(COLOURS[background]), cover, COLOURS[colour])
    name = shapes[0] if len(set(shapes)) == 1 else "shape"
    return Scene(picture, cover > 0.5, colour, name, background)


def random_clutter(rng: Random) -> Picture:
    """Overlapping shapes in any colours, so that a user's own picture survives the models."""
    picture = blank(_any_colour(rng))
    if rng.random() < 0.3:
        ramp = np.tile(np.linspace(0, 1, SIZE), (SIZE, 1))
        picture = paint(picture, np.rot90(ramp, rng.randrange(4)), _any_colour(rng))
    for _ in range(rng.randint(1, 5)):
        picture = paint(picture, _random_shape(rng, rng.uniform(7, 24))[1], _any_colour(rng))
    return picture


def random_mask(rng: Random) -> Mask:
    """A box, an oval or a brush stroke."""
    canvas = Image.new("1", (SIZE, SIZE))
    draw = ImageDraw.Draw(canvas)
    x, y = rng.uniform(8, SIZE - 8), rng.uniform(8, SIZE - 8)
    if rng.random() < 0.5:
        dx, dy = rng.uniform(6, 20), rng.uniform(6, 20)
        rng.choice([draw.rectangle, draw.ellipse])((x - dx, y - dy, x + dx, y + dy), fill=1)
    else:
        radius, heading = rng.uniform(3, 9), rng.uniform(0, 2 * np.pi)
        for _ in range(rng.randint(8, 35)):
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=1)
            heading += rng.gauss(0, 0.4)
            x = min(max(x + 2 * np.cos(heading), 0), SIZE)
            y = min(max(y + 2 * np.sin(heading), 0), SIZE)
    return np.asarray(canvas.convert("L")) > 0


def random_repaint(rng: Random) -> Repaint:
    picture = random_clutter(rng) if rng.random() < 0.6 else random_scene(rng).picture
    return Repaint(picture, random_mask(rng), rng.choice(list(COLOURS)))


def unseen_scenes(count: int = 50) -> list[Scene]:
    """The scenes that are scored. No training stage uses these seeds."""
    return [random_scene(Random(f"unseen scene {index}")) for index in range(count)]


def unseen_repaints(count: int = 50) -> list[Repaint]:
    return [random_repaint(Random(f"unseen repaint {index}")) for index in range(count)]


def _random_shape(rng: Random, radius: float) -> tuple[str, NDArray]:
    x, y = (rng.uniform(radius + 2, SIZE - radius - 2) for _ in range(2))
    shape = rng.choice([*SHAPES, "shape"])
    if shape != "shape":
        return shape, coverage(shape, x, y, radius, rng.choice([0, rng.uniform(-0.4, 0.4)]))
    corners = rng.choice([4, 5, 6, 7, 48])
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False) + np.pi / corners
    radii = radius * np.array([rng.uniform(0.75, 1) if corners < 48 else 1 for _ in angles])
    across = rng.uniform(0.55, 1) * radii * np.sin(angles)
    return shape, _fill(across, radii * np.cos(angles), x, y, rng.uniform(0, np.pi))


def _fill(across: NDArray, down: NDArray, x: float, y: float, turn: float) -> NDArray:
    points = ((across + 1j * down) * np.exp(1j * turn) + complex(x, y)) * _OVERSAMPLE
    canvas = Image.new("L", (SIZE * _OVERSAMPLE,) * 2)
    ImageDraw.Draw(canvas).polygon([(point.real, point.imag) for point in points], fill=255)
    return np.asarray(canvas.reduce(_OVERSAMPLE), dtype=np.float32) / 255


def _any_colour(rng: Random) -> Rgb:
    if rng.random() < 0.6:
        return rng.choice(list(COLOURS.values()))
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def contrast(first: str, second: str) -> int:
    return max(abs(a - b) for a, b in zip(COLOURS[first], COLOURS[second], strict=True))
