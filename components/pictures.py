"""The box that takes a picture, and a stand-in for what is in it."""

import functools
from fractions import Fraction
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app.engine.picture_pool import PicturePool
from app.errors import StudioError
from app.imaging import views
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
            outline(studio.engine.pool, path)
            return _converted(studio, visitor_of(request), path) or gr.skip()
        except StudioError as cause:
            gr.Warning(escape(str(cause), quote=False))
            return None

    box.upload(uploaded, box, box, **PRIVATE)
    return box


def for_a_box(studio: Studio, visitor: str, path: Path) -> str:
    """A stored picture, as the value of a picture box."""
    return _converted(studio, visitor, path) or studio.files.publish(visitor, path)


def _converted(studio: Studio, visitor: str, path: Path) -> str | None:
    """As a PNG, if browsers cannot show its format."""
    with studio.files.draft(visitor) as target:
        if studio.engine.pool.read(views.convert_for_browsers, path, target):
            return str(target)
        target.unlink()
    return None


def outline(pool: PicturePool, path: Path) -> Image.Image:
    """A small blank picture of the same shape, which is all that a forecast needs of a photo."""
    width, height = _upright_size(pool, path)
    ratio = Fraction(min(width, height), max(width, height)).limit_denominator(_OUTLINE_SIDE)
    short, long = (ratio or Fraction(1, _OUTLINE_SIDE)).as_integer_ratio()
    return Image.new("RGB", (short, long) if width < height else (long, short))


@functools.lru_cache(maxsize=256)
def _upright_size(pool: PicturePool, path: Path) -> tuple[int, int]:
    """A name in the server's cache always stands for the same content."""
    return pool.read(views.upright_size, path)
