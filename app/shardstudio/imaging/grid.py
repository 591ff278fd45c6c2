"""The comparison grid of a sweep."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from shardstudio.imaging.control.maps import scaled_size
from shardstudio.imaging.io.reading import read_picture, stored_size

MOST_PIXELS = 24_000_000  # of all cells together
_LARGEST_CELL, _SMALLEST_CELL = 768, 96
_GAP = 8


def grid(
    columns: Sequence[str], rows: Sequence[str], cells: Mapping[tuple[int, int], Path]
) -> Image.Image:
    """``cells`` is by row and column, and may have gaps. A label may have several lines."""
    width, height = _cell_size(next(iter(cells.values())), len(rows) * len(columns))
    font = ImageFont.load_default(max(13, max(width, height) // 20))
    ruler = ImageDraw.Draw(Image.new("RGB", (1, 1)))
    heads = [ruler.multiline_textbbox((0, 0), label, font) for label in columns]
    sides = [ruler.multiline_textbbox((0, 0), label, font) for label in rows]
    # A cell is never smaller than its labels, so that they cannot run into each other.
    across = math.ceil(max(width, *(box[2] for box in heads))) + _GAP
    down = math.ceil(max(height, *(box[3] for box in sides))) + _GAP
    left = math.ceil(max(box[2] for box in sides)) + 2 * _GAP
    top = math.ceil(max(box[3] for box in heads)) + 2 * _GAP
    sheet = Image.new("RGB", (left + across * len(columns), top + down * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    for column, label in enumerate(columns):
        middle = left + column * across + (across - _GAP) / 2, top / 2
        pen.multiline_text(middle, label, "black", font, "mm", align="center")
    for row, label in enumerate(rows):
        pen.multiline_text((_GAP, top + row * down + (down - _GAP) / 2), label, "black", font, "lm")
    for (row, column), path in cells.items():
        cell = ImageOps.pad(read_picture(path).in_srgb(), (width, height), color="white")
        if cell.mode == "RGBA" and sheet.mode == "RGB":
            sheet.putalpha(255)  # the labels keep their white
        x = left + column * across + (across - _GAP - width) // 2
        y = top + row * down + (down - _GAP - height) // 2
        sheet.paste(cell, (x, y))
    return sheet


def _cell_size(sample: Path, count: int) -> tuple[int, int]:
    width, height = stored_size(sample)
    side = min(_LARGEST_CELL, max(_SMALLEST_CELL, width, height), math.isqrt(MOST_PIXELS // count))
    return scaled_size((width, height), side / max(width, height))
