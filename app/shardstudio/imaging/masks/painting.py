"""What was painted on the canvas, as a mask. The job and the canvas's overlay both come from here.

Points are in the upright picture's pixels, where the first pixel spans 0 to 1.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin
from pydantic import BaseModel, Field

from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import read_mask, read_mask_with_notice
from shardstudio.imaging.masks import inpainting
from shardstudio.imaging.metadata.embedded import png_texts
from shardstudio.requests.tasks import InpaintRequest

_SHIFT = 4  # OpenCV takes points in sixteenths of a pixel
_MOST_WORK = 30e9  # pixels written, which is some seconds
_MOST_FILES = 8
_FILES_KEY = "shardstudio-mask-files"
_OVERLAY_SIDE = 4096
_OVERLAY_COLOUR = bytes((255, 45, 125))

_Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
_Points = Annotated[list[tuple[_Coordinate, _Coordinate]], Field(min_length=1)]


class Brush(BaseModel):
    tool: Literal["brush"]
    points: _Points
    size: Annotated[float, Field(gt=0, le=16384)]
    erase: bool = False


class Rectangle(BaseModel):
    tool: Literal["rectangle"]
    points: Annotated[_Points, Field(min_length=2, max_length=2)]  # opposite corners
    erase: bool = False


class Shape(BaseModel):
    """A lasso, or a selected object. A ring inside another is a hole."""

    tool: Literal["shape"]
    rings: Annotated[list[_Points], Field(min_length=1)]
    erase: bool = False


class MaskFile(BaseModel):
    tool: Literal["file"]
    digest: str
    name: str
    erase: bool = False


class Clear(BaseModel):
    """A stroke too, so that it can be undone."""

    tool: Literal["clear"]


Stroke = Annotated[Brush | Rectangle | Shape | MaskFile | Clear, Field(discriminator="tool")]


class Painting(NamedTuple):
    shape: Size
    strokes: Sequence[Stroke]
    files: Mapping[str, Path]  # of its mask files, by digest


class Overlay(NamedTuple):
    """Its boxes are in the picture's own pixels, so outpainting lies below 0."""

    png: bytes
    extent: inpainting.Box  # that the PNG covers
    region: inpainting.Box  # that the model sees
    size: Size  # at which it sees that


def in_effect(strokes: Sequence[Stroke]) -> Sequence[Stroke]:
    cleared = [index for index, stroke in enumerate(strokes) if isinstance(stroke, Clear)]
    return strokes[cleared[-1] + 1 :] if cleared else strokes


def mask_of(painting: Painting) -> np.ndarray:
    """255 where to repaint, before it is inverted."""
    strokes = in_effect(painting.strokes)
    _check_limits(strokes, painting.shape)
    mask = np.zeros(painting.shape[::-1], np.uint8)
    for stroke in strokes:
        assert not isinstance(stroke, Clear)
        value = 0 if stroke.erase else 255
        if isinstance(stroke, MaskFile):
            area = read_mask(painting.files[stroke.digest])
            mask[inpainting.scaled_mask(area, painting.shape)] = value
        elif isinstance(stroke, Rectangle):
            (left, top), (right, bottom) = np.sort(np.rint(stroke.points).clip(0), 0).astype(int)
            mask[top:bottom, left:right] = value
        elif isinstance(stroke, Shape):
            cv2.fillPoly(mask, [_fixed(ring) for ring in stroke.rings], value, shift=_SHIFT)
        else:
            line = _fixed([stroke.points[0], *stroke.points])  # a lone point gives a dot
            thickness = max(1, round(stroke.size) - 1)  # OpenCV also fills the line's outline
            cv2.polylines(mask, [line], False, value, thickness, shift=_SHIFT)
    return mask


def check_mask_file(path: Path, shape: Size | None) -> str | None:
    """Returns how it was read, if that was a judgement. ``shape`` is its picture's."""
    mask, notice = read_mask_with_notice(path)
    if not (inpainting.scaled_mask(mask, shape) if shape else mask).any():
        raise BadInput(
            f"The mask '{path.name}' is empty. Paint the area to repaint in white on black, or on "
            "transparency."
        )
    return notice


def write_mask(painting: Painting, target: Path) -> None:
    """It names the mask files that went into it, so that Delete finds those too."""
    info = PngImagePlugin.PngInfo()
    if painting.files:
        info.add_text(_FILES_KEY, " ".join(painting.files))
    Image.fromarray(mask_of(painting) > 0).save(target, "PNG", compress_level=1, pnginfo=info)


def mask_files_in(mask: Path) -> list[str]:
    """The digests that ``write_mask`` noted. Any other file has none."""
    return png_texts(mask, [_FILES_KEY]).get(_FILES_KEY, "").split(maxsplit=_MOST_FILES)


def overlay(
    painting: Painting, request: InpaintRequest, native_size: int, multiple: int
) -> Overlay | None:
    """What a job would repaint, or None if that is nothing. The request's pictures are not read."""
    mask = mask_of(painting) > 0
    if (mask == request.invert).all() and not any(request.outpaint):
        return None
    blend, box, size = inpainting.region(request, mask, painting.shape, native_size, multiple)
    left, top, width, height = cv2.boundingRect(blend)
    image = Image.fromarray(blend[top : top + height, left : left + width])
    image.thumbnail((_OVERLAY_SIDE, _OVERLAY_SIDE), Image.Resampling.BOX)
    image.putpalette(_OVERLAY_COLOUR * 256)
    data = io.BytesIO()
    image.save(data, "PNG", transparency=bytes(range(256)), compress_level=3)

    def on_the_picture(box: inpainting.Box) -> inpainting.Box:
        x, y = request.outpaint[:2]
        return box[0] - x, box[1] - y, box[2] - x, box[3] - y

    extent = left, top, left + width, top + height
    return Overlay(data.getvalue(), on_the_picture(extent), on_the_picture(box), size)


def _fixed(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """OpenCV counts from the first pixel's centre."""
    return np.rint((np.array(points) - 0.5) * 2**_SHIFT).astype(np.int32)


def _check_limits(strokes: Sequence[Stroke], shape: Size) -> None:
    if sum(isinstance(stroke, MaskFile) for stroke in strokes) > _MOST_FILES:
        raise BadInput(f"The mask has more than {_MOST_FILES} files. Undo one, or clear the mask.")
    if sum(_work(stroke, shape) for stroke in strokes) > _MOST_WORK:
        raise BadInput(
            "The mask has too many large strokes. Undo some, or cover the area with the lasso."
        )


def _work(stroke: Stroke, shape: Size) -> float:
    """About how many pixels drawing it takes."""
    pixels = shape[0] * shape[1]
    if isinstance(stroke, Brush):
        lengths = np.hypot(*np.diff(stroke.points, axis=0, prepend=stroke.points[:1]).T)
        return float(np.minimum((lengths + stroke.size) * stroke.size, pixels).sum())
    if isinstance(stroke, Shape):
        # An edge is stepped through row by row, which is far slower than filling.
        rows = sum(np.abs(np.diff(ring, axis=0)).sum() for ring in stroke.rings)
        return pixels + 100 * float(rows)
    return pixels
