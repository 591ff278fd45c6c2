"""Cuts an enlarged picture into tiles on the disk, and joins them so that no seam shows."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from shardstudio.imaging.io.reading import Picture, read_picture
from shardstudio.imaging.masks import retouching
from shardstudio.requests.tiling import Size, Tiling

_FAINT_ALPHA = 16  # below it, a pixel's colour is mostly rounding


@dataclass(frozen=True)
class TileFolder:
    """Each tile is a file, which its redrawn self replaces. So no process holds them all."""

    path: Path
    tiling: Tiling

    def cut(self, enlarged: Image.Image) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for number, box in enumerate(self.tiling.boxes):
            tile = enlarged if self.tiling.count == 1 else enlarged.crop(box)
            tile.save(self._file(number))

    def read(self, number: int) -> Image.Image:
        with Image.open(self._file(number)) as tile:
            tile.load()
        return tile

    def replace(self, number: int, drawn: Image.Image) -> None:
        """It can be tried again after a full disk."""
        before, draft = self.read(number), self._file(-1 - number)
        drawn = drawn.convert("RGB").crop((0, 0, *before.size))
        with_colours_of(before, drawn, self.tiling.overlap).save(draft)
        draft.replace(self._file(number))

    def joined(self) -> Image.Image:
        return joined(self.tiling, self.read)

    def _file(self, number: int) -> Path:
        return self.path / f"{number}.bmp"


def cut_with_lanczos(photo: Path, folder: TileFolder) -> None:
    folder.cut(colours_of(read_picture(photo)).resize(folder.tiling.size, Image.Resampling.LANCZOS))


def colours_of(picture: Picture) -> Image.Image:
    """Where it is transparent it gets the colours round about, or its outline would be fringed."""
    if picture.alpha is None or not (hidden := np.asarray(picture.alpha) < _FAINT_ALPHA).any():
        return picture.rgb
    return retouching.filled(picture.rgb, hidden)


def extended(tile: Image.Image, size: Size) -> Image.Image:
    """Past the picture's edges, the edge pixels repeat."""
    margins = (0, size[1] - tile.height), (0, size[0] - tile.width), (0, 0)
    return Image.fromarray(np.pad(np.asarray(tile), margins, mode="edge"))


def with_colours_of(before: Image.Image, drawn: Image.Image, cell: int) -> Image.Image:
    """A model shifts each tile's tones in its own way. What is finer than a cell stays as drawn."""
    values = np.asarray(drawn, np.float32)
    cells = max(1, round(drawn.width / cell)), max(1, round(drawn.height / cell))
    shift = cv2.resize(np.asarray(before) - values, cells, interpolation=cv2.INTER_AREA)
    values += cv2.resize(shift, drawn.size, interpolation=cv2.INTER_CUBIC)
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def joined(tiling: Tiling, tile_of: Callable[[int], Image.Image]) -> Image.Image:
    """Each row is joined first, or a corner where four tiles meet would show an edge."""
    if tiling.count == 1:
        return tile_of(0)
    columns, numbers = len(tiling.starts(0)), itertools.count()
    row_size = tiling.size[0], min(tiling.size[1], tiling.tile[1])
    rows = (
        _chained(tiling, 0, row_size, map(tile_of, itertools.islice(numbers, columns)))
        for _ in tiling.starts(1)
    )
    return _chained(tiling, 1, tiling.size, rows)


def _chained(tiling: Tiling, axis: int, size: Size, parts: Iterable[Image.Image]) -> Image.Image:
    """Each part fades in over the one before, in the middle of what they share."""
    whole, end = Image.new("RGB", size), 0
    for start, part in zip(tiling.starts(axis), parts, strict=True):
        mask = None
        if start:
            from_middle = np.arange(part.size[axis]) + 0.5 - (end - start) / 2
            ramp = np.clip(0.5 + from_middle / tiling.overlap, 0, 1)
            levels = (255 * ramp**2 * (3 - 2 * ramp)).round().astype(np.uint8)
            line = Image.fromarray(levels[:, None] if axis else levels[None])
            mask = line.resize(part.size, Image.Resampling.NEAREST)
        whole.paste(part, (0, start) if axis else (start, 0), mask)
        end = start + part.size[axis]
    return whole
