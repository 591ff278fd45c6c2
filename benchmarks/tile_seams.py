"""Seams between an upscale's tiles on the demo model, beside a hard join of the same tiles.

docs/upscaling.md has the figures.
"""

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from shardstudio.imaging.io.reading import read_picture
from shardstudio.imaging.tiles import TileFolder
from shardstudio.requests.tiling import Tiling
from shardstudio.settings import ASSETS

SIDE, MULTIPLE = 64, 8  # the demo model's
_EDGE, _NEAR = 10, 4  # in levels, and in pixels


class Steps(NamedTuple):
    """The largest step that redrawing adds along a whole row or column, in levels of 255."""

    where_tiles_meet: float
    elsewhere: float


def demo_pipeline() -> Any:
    pipe = diffusers.FluxImg2ImgPipeline.from_pretrained(ASSETS / "demo/flux")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def measure(pipe: Any, picture: Image.Image, strength: float) -> tuple[Steps, Steps]:
    """For the app's join, and for one that cuts in the middle of each overlap."""
    enlarged = picture.resize((4 * picture.width, 4 * picture.height), Image.Resampling.LANCZOS)
    tiling, hard = Tiling.for_model(enlarged.size, SIDE, MULTIPLE), enlarged.copy()
    with tempfile.TemporaryDirectory() as path:
        folder = TileFolder(Path(path), tiling)
        folder.cut(enlarged)
        for number, (left, top, _, _) in enumerate(tiling.boxes):
            tile = folder.read(number)
            drawn = pipe(
                "shapes",
                image=tile,
                width=tile.width,
                height=tile.height,
                strength=strength,
                num_inference_steps=8,
                max_sequence_length=16,
                generator=torch.Generator().manual_seed(number),
            ).images[0]
            folder.replace(number, drawn)
            x, y = (_half_overlap(tiling, axis, start) for axis, start in enumerate((left, top)))
            hard.paste(drawn.crop((x, y, *drawn.size)), (left + x, top + y))
        return _steps(folder.joined(), enlarged, tiling), _steps(hard, enlarged, tiling)


def _half_overlap(tiling: Tiling, axis: int, start: int) -> int:
    earlier = [other for other in tiling.starts(axis) if other < start]
    return (earlier[-1] + tiling.tile[axis] - start) // 2 if earlier else 0


def _steps(result: Image.Image, enlarged: Image.Image, tiling: Tiling) -> Steps:
    before, meeting, elsewhere = np.asarray(enlarged, float), [], []
    for axis in (0, 1):
        lines = _line_steps(np.asarray(result) - before, axis)
        # A horizon is made sharper, and is no seam. Nor is the picture's own rim.
        is_edge = ndimage.binary_dilation(_line_steps(before, axis) > _EDGE, iterations=_NEAR)
        is_edge[:_NEAR] = is_edge[-_NEAR:] = True
        is_shared = np.zeros(len(lines), bool)
        for earlier, start in itertools.pairwise(tiling.starts(axis)):
            is_shared[start - 1 : earlier + tiling.tile[axis]] = True
        meeting.append(lines[is_shared & ~is_edge].max())
        elsewhere.append(lines[~is_shared & ~is_edge].max())
    return Steps(max(meeting), max(elsewhere))


def _line_steps(values: np.ndarray, axis: int) -> np.ndarray:
    """From each column to the next, or each row. The median, as a seam runs the whole way."""
    return np.median(np.abs(np.diff(values, axis=1 - axis)).mean(axis=2), axis=axis)


def main() -> None:
    pipe = demo_pipeline()
    photos = [read_picture(Path(name)).flattened() for name in sys.argv[1:]]
    pictures = [photo.resize((SIDE, SIDE), Image.Resampling.LANCZOS) for photo in photos]
    for strength in (0.25, 0.5):
        ours, hard = np.mean([measure(pipe, picture, strength) for picture in pictures], axis=0)
        for name, (meeting, elsewhere) in (("the app", ours), ("a hard join", hard)):
            print(f"strength {strength}, {name}: {meeting:.1f} at seams, {elsewhere:.1f} elsewhere")


if __name__ == "__main__":
    main()
