"""The box that takes a picture, and a stand-in for what is in it."""

import functools
from fractions import Fraction
from typing import Any

import pydantic
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import Size
from shardstudio_ui.stored_pictures import StoredPicture
from shardstudio_ui.widgets import widget

EMPTY = "null"
_OUTLINE_SIDE = 512
_adapter = functools.cache(pydantic.TypeAdapter)


def picture_box(label: str, hint: str, elem_id: str, role: str = "image") -> Any:
    """``role`` names its picture in messages."""
    return widget("picture-box", elem_id, label=label, hint=hint, role=role)


def picture_in(value: Any) -> StoredPicture | None:
    """From a box's value."""
    return parsed(StoredPicture | None, value, "A picture")


def parsed(kind: Any, value: Any, what: str) -> Any:
    """The JSON value of one of our widgets."""
    try:
        return _adapter(kind).validate_json(value or EMPTY)
    except pydantic.ValidationError:
        raise BadInput(f"{what} in the form cannot be read. Remove it, and add it again.") from None


def outline(size: Size) -> Image.Image:
    """A small blank picture of the same shape, which is all that a forecast needs of a photo."""
    width, height = size
    ratio = Fraction(min(width, height), max(width, height)).limit_denominator(_OUTLINE_SIDE)
    short, long = (ratio or Fraction(1, _OUTLINE_SIDE)).as_integer_ratio()
    return Image.new("RGB", (short, long) if width < height else (long, short))
