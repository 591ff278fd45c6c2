"""The box that takes a picture, and smaller stand-ins for large pictures."""

import functools
from fractions import Fraction
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app.errors import BadInput
from app.imaging.reading import read_picture
from components.preprocessing import converted_by
from components.studio import PRIVATE, Studio, visitor_of

_OUTLINE_SIDE = 512


def picture_box(studio: Studio, label: str, hint: str, elem_id: str, height: int) -> Any:
    """Its value is the path of the file as it was uploaded."""
    box = gr.Image(
        label=label,
        placeholder=hint,
        type="filepath",
        sources=["upload", "clipboard"],
        height=height,
        min_width=140,
        format="png",
        buttons=[],
        elem_id=elem_id,
        elem_classes=["result", "picture"],
    )
    # Gradio would open the file first, and answer a bad one with a bare "Error".
    converted_by(lambda payload: Path(payload.path) if payload else None, box)

    def uploaded(path: Path | None, request: gr.Request) -> Any:
        if path is None:  # it was cleared meanwhile
            return gr.skip()
        try:
            outline(path)
        except BadInput as cause:
            gr.Warning(escape(str(cause), quote=False))
            return None
        with Image.open(path) as file:
            if file.format not in ("TIFF", "HEIF"):  # which browsers cannot show
                return gr.skip()
        return studio.files.show(visitor_of(request), read_picture(path).image())

    box.upload(uploaded, box, box, **PRIVATE)
    return box


def outline(path: Path) -> Image.Image:
    """A small blank picture of the same shape, which is all that a forecast needs of a photo."""
    width, height = _upright_size(path)
    ratio = Fraction(min(width, height), max(width, height)).limit_denominator(_OUTLINE_SIDE)
    short, long = (ratio or Fraction(1, _OUTLINE_SIDE)).as_integer_ratio()
    return Image.new("RGB", (short, long) if width < height else (long, short))


@functools.lru_cache(maxsize=256)
def _upright_size(path: Path) -> tuple[int, int]:
    """A name in the server's cache always stands for the same content."""
    return read_picture(path).rgb.size


def for_screen(image: Image.Image, longest: int = 1280) -> Image.Image:
    """A copy that is quick to show and large enough to paint on."""
    scale = min(longest / max(image.size), max(1, 512 // max(image.size)))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
