"""A pipeline's work on pictures, as functions that a helper process can run."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.imaging.control import maps as maps
from shardstudio.imaging.grid import grid
from shardstudio.imaging.io import backdrops, views
from shardstudio.imaging.io.reading import Picture, read_picture
from shardstudio.imaging.io.writing import Encoding, Written, write_draft, write_with_texts
from shardstudio.imaging.metadata import embedded
from shardstudio.imaging.metadata.parameters import is_only_enlarged
from shardstudio.imaging.metadata.photo_details import Details, keep_colour_space, read_details
from shardstudio.imaging.metadata.png_record import KEYWORDS, Record, read_record, read_settings
from shardstudio.imaging.tiles import TileFolder
from shardstudio.pipelines.pipeline import Pipeline
from shardstudio.requests.batches import Grid
from shardstudio.requests.options import PictureSource
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.tasks import Request, Steering

# A blank map inside the inputs, the part of a picture to make it from, and its control.
Unmade = tuple[Image.Image, Image.Image, Steering]
_POSE_SIDE = 1024


class Finished(NamedTuple):
    format: str
    notices: list[str]
    thumbnail: bytes


def control_region(
    picture: Picture | PictureSource, control: Steering, size: maps.Size, fit: str
) -> Image.Image:
    picture = picture if isinstance(picture, Picture) else read_picture(picture)
    if control.preprocess in (None, "none"):
        flat = backdrops.as_map(picture)
    elif control.preprocess in ("gray", "blur", "pose", "tile"):
        flat = backdrops.for_tones(picture)
    else:
        flat = backdrops.for_edges(picture)
    if control.preprocess == "pose":  # people are sought at this size, however small the map is
        size = maps.scaled_size(size, max(1, _POSE_SIDE / max(size)))
    return maps.fitted_region(flat, size, fit)


def prepare(
    pipeline: Pipeline[Any, Any], request: Request, stack: Stack
) -> tuple[Prepared, list[Unmade]]:
    """The maps are left to the caller, since one may need a model."""
    unmade: list[Unmade] = []

    def blank_map(
        picture: Picture | PictureSource, control: Steering, size: maps.Size, fit: str
    ) -> Image.Image:
        blank = Image.new("RGB", size)
        unmade.append((blank, control_region(picture, control, size, fit), control))
        return blank

    return pipeline.prepare(request, stack, blank_map), unmade


def finish(
    pipeline: Pipeline[Any, Any],
    request: Request,
    stack: Stack,
    drawn: Image.Image | TileFolder,
    draft: Path,
    record: Record | None,
    encoding: Encoding,
) -> Finished:
    """Writes the user's picture."""
    drawn = drawn.joined() if isinstance(drawn, TileFolder) else drawn
    image = pipeline.finisher(request, stack)(drawn)
    details, notices, earlier = Details(), [], ""
    if isinstance(request.photo, Path):
        details, notices = read_details(request.photo), keep_colour_space(image, request.photo)
        with contextlib.suppress(BadInput):  # it has no settings
            if record and is_only_enlarged(record):
                earlier = read_settings(request.photo).get("parameters", "")
    written = write_draft(image, draft, record, details, encoding, earlier)
    return Finished(written.format, notices + written.notices, views.thumbnail(image))


def finish_grid(
    layout: Grid, files: dict[int, Path], sweep: Record | None, draft: Path, encoding: Encoding
) -> Finished:
    """``files`` has those of its pictures that were made, by number.

    It gets the settings of the first, so that History finds it with them, and ``sweep``.
    """
    record = None
    with contextlib.suppress(BadInput):  # they were saved without any
        record = read_record(files[min(files)]) | {"grid": True, "sweep": sweep}
    cells = {place: files[number] for place, number in layout.cells.items() if number in files}
    image = grid(layout.columns, layout.rows, cells)
    return Finished(*write_draft(image, draft, record, encoding=encoding), views.thumbnail(image))


def convert(picture: Path, draft: Path, encoding: Encoding) -> Written:
    """Writes a picture of History in another form, with its settings and its details."""
    settings = embedded.png_texts(picture, KEYWORDS)
    return write_with_texts(
        read_picture(picture).image(), draft, settings, read_details(picture), encoding
    )
