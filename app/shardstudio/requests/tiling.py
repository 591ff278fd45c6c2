"""Where the overlapping tiles of a large picture lie."""

import math
from dataclasses import dataclass
from typing import Self

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right, bottom
_OVERLAPS = 8  # in a tile's side
# Of the model's own side. With one overlap more, two tiles make twice that side, and four 4096.
_LEAST_SHARE, _MOST_SHARE = 0.75, 1 + 1 / _OVERLAPS


@dataclass(frozen=True)
class Tiling:
    """Its tiles are numbered by row. They have one size, and pass only a smaller picture's edge."""

    size: Size
    tile: Size
    overlap: int  # at least

    @classmethod
    def of_tiles(cls, size: Size, tile: Size, multiple: int = 1) -> Self:
        """With tiles of this size, unless the picture is smaller."""
        width, height = (min(t, _rounded_up(s, multiple)) for s, t in zip(size, tile, strict=True))
        return cls(size, (width, height), min(tile) // _OVERLAPS)

    @classmethod
    def for_model(cls, size: Size, side: int, multiple: int) -> Self:
        """With the fewest tiles of about ``side`` pixels, and no more overlap than they need."""
        overlap = side // _OVERLAPS

        def tile_side(length: int) -> int:
            count = _count(length, int(side * _MOST_SHARE), overlap)
            needed = (length + (count - 1) * overlap) / count
            return _rounded_up(max(needed, min(length, side * _LEAST_SHARE)), multiple)

        return cls(size, (tile_side(size[0]), tile_side(size[1])), overlap)

    def starts(self, axis: int) -> list[int]:
        """Of the columns for axis 0, and of the rows for 1."""
        length, side = self.size[axis], self.tile[axis]
        gaps = _count(length, side, self.overlap) - 1
        return [0, *((length - side) * n // gaps for n in range(1, gaps + 1))]

    @property
    def boxes(self) -> list[Box]:
        """The part of each tile that lies on the picture."""
        width, height = map(min, self.size, self.tile)
        return [(x, y, x + width, y + height) for y in self.starts(1) for x in self.starts(0)]

    @property
    def count(self) -> int:
        return len(self.starts(0)) * len(self.starts(1))


def _count(length: int, side: int, overlap: int) -> int:
    return 1 if length <= side else math.ceil((length - overlap) / (side - overlap))


def _rounded_up(length: float, multiple: int) -> int:
    return math.ceil(max(16, length) / multiple) * multiple
