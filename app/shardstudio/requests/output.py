"""How a result is handed over: its format, its name, and whether it tells where it was taken.

None of this changes the picture, so no record has it.
"""

import re
import string
from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from shardstudio.errors import BadInput
from shardstudio.requests.options import CONFIG, Options, Shown, Switch, Text, Whole

USUAL_QUALITY = 90
NAME_FIELDS = ("stem", "number", "seed", "prompt", "model", "task", "date", "time")
_LISTED = ", ".join(f"{{{name}}}" for name in NAME_FIELDS)
_LONGEST_TEMPLATE = 200


def _format_name(typed: str) -> str:
    name = typed.lower().removeprefix(".")
    return "jpeg" if name == "jpg" else name


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Output(Options):
    format: Annotated[
        Literal["png", "jpeg", "webp", "same"],
        Shown(spelling=_format_name),
        Field(description="of the files; same is that of each input picture"),
    ] = "png"
    quality: Annotated[
        Whole | None,
        Field(
            ge=1,
            le=100,
            description=f"of a JPEG or a WebP, which is lossless at 100 (default: {USUAL_QUALITY})",
        ),
    ] = None
    name: Annotated[
        Text | None,
        Shown(metavar="TEMPLATE"),
        Field(description=f"of each file, without its ending, from any text and {_LISTED}"),
    ] = None
    keep_location: Annotated[
        Switch, Field(description="also keep a photo's location and its camera's serial number")
    ] = False

    def __post_init__(self) -> None:
        if self.quality is not None and self.format == "png":
            raise BadInput(
                "A PNG is lossless, and takes no quality. Choose the format jpeg or webp, or leave "
                "quality out."
            )
        if self.name is not None:
            _check_template(self.name)


def fields_in(template: str) -> set[str]:
    """Raises BadInput for anything in braces but one of the fields."""
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError:
        raise BadInput("The name has a lone brace. Write a field as {stem}.") from None
    for _, field, form, conversion in parts:
        if field not in NAME_FIELDS or form or conversion:
            what = f"a form for {{{field}}}" if field in NAME_FIELDS else f"the field {field!r}"
            raise BadInput(f"The name has {what}, which is unknown. Use any of {_LISTED}.")
    return {str(part[1]) for part in parts}


def _check_template(template: str) -> None:
    if not template.strip() or len(template) > _LONGEST_TEMPLATE:
        raise BadInput(f"The name must have 1 to {_LONGEST_TEMPLATE} characters, as in {{stem}}.")
    if re.search(r"[/\\]", template):
        raise BadInput("The name has a slash, but all files go into one folder. Leave it out.")
    if re.search(r"\.(png|jpe?g|webp|tiff?|avif|hei[cf]|bmp|gif)$", template, re.IGNORECASE):
        raise BadInput("The name's ending comes from the format. Leave it out, and set the format.")
    fields_in(template)
