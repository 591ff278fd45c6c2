"""A pipeline's work on pictures, as functions that a helper process can run."""

import contextlib
from pathlib import Path
from typing import Any

from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.imaging.control import maps as maps
from shardstudio.imaging.grid import grid
from shardstudio.imaging.io import backdrops, views
from shardstudio.imaging.io.reading import Picture, read_picture
from shardstudio.imaging.metadata.png_record import Record, read_record, write_draft
from shardstudio.pipelines.pipeline import Pipeline
from shardstudio.requests.batches import Grid
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.tasks import Control, Request

# A blank map inside the inputs, the part of a picture to make it from, and its control.
Unmade = tuple[Image.Image, Image.Image, Control]


def control_region(
    picture: Picture | Path, control: Control, size: maps.Size, fit: str
) -> Image.Image:
    picture = read_picture(picture) if isinstance(picture, Path) else picture
    if control.preprocess in (None, "none"):
        flat = backdrops.as_map(picture)
    elif control.preprocess in ("gray", "blur"):
        flat = backdrops.for_tones(picture)
    else:
        flat = backdrops.for_edges(picture)
    return maps.fitted_region(flat, size, fit)


def prepare(
    pipeline: Pipeline[Any, Any], request: Request, stack: Stack
) -> tuple[Prepared, list[Unmade]]:
    """The maps are left to the caller, since one may need the depth model."""
    unmade: list[Unmade] = []

    def blank_map(picture: Picture, control: Control, size: maps.Size, fit: str) -> Image.Image:
        blank = Image.new("RGB", size)
        unmade.append((blank, control_region(picture, control, size, fit), control))
        return blank

    return pipeline.prepare(request, stack, blank_map), unmade


def finish(
    pipeline: Pipeline[Any, Any],
    request: Request,
    stack: Stack,
    drawn: Image.Image,
    draft: Path,
    record: Record | None,
) -> bytes:
    """Writes the user's picture, and returns its thumbnail."""
    image = pipeline.finisher(request, stack)(drawn)
    write_draft(image, draft, record)
    return views.thumbnail(image)


def finish_grid(layout: Grid, files: dict[int, Path], draft: Path, sweep: Record | None) -> bytes:
    """``files`` has those of its pictures that were made, by number.

    It gets the settings of the first, so that History finds it with them, and ``sweep``.
    """
    record = None
    with contextlib.suppress(BadInput):  # they were saved without any
        record = read_record(files[min(files)]) | {"grid": True, "sweep": sweep}
    cells = {place: files[number] for place, number in layout.cells.items() if number in files}
    image = grid(layout.columns, layout.rows, cells)
    write_draft(image, draft, record)
    return views.thumbnail(image)
