"""An option, of a request or of the settings, is one pydantic field.

Its flag, help, bounds and complaint are all read from that field.
"""

import functools
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

import pydantic
from PIL import Image
from pydantic.fields import FieldInfo

from shardstudio.errors import BadInput


def _plain_number(value: Any) -> Any:
    """diffusers refuses NumPy's numbers, and pydantic would take True and "3" for numbers."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError("not a number")
    return int(value) if isinstance(value, Integral) else float(value)


def _encodable(text: str) -> str:
    text.encode()  # a command line that is not UTF-8 arrives with lone surrogates
    return text


Whole = Annotated[int, pydantic.BeforeValidator(_plain_number)]
Number = Annotated[float, pydantic.BeforeValidator(_plain_number)]
Switch = pydantic.StrictBool
Text = Annotated[pydantic.StrictStr, pydantic.AfterValidator(_encodable)]
PictureSource = Path | Image.Image
CONFIG = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)

_METAVARS = {int: "N", float: "F", str: "TEXT", Path: "FILE"}
_EXPECTED = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text, in UTF-8",
    Path: "a picture file",
}


@dataclass(frozen=True)
class Shown:
    """Annotates a field whose flag or wording does not follow from its name and type."""

    name: str | None = None  # of its flag and its API argument
    metavar: str | None = None
    expected: str | None = None  # for a complaint
    parts: tuple[str, ...] = ()  # the names of a tuple's items
    as_text: bool = False  # a flag gives text, which the field parses
    spelling: Callable[[str], str] = str.lower  # from what was typed, to one of its choices
    read: Callable[[Any], Any] | None = None  # of a setting: from text, or a value of TOML's


@dataclass(frozen=True)
class Model:
    """Annotates a field that names a model. ``kind`` is None for the pipeline's own kinds."""

    kind: str | None = None


@dataclass(frozen=True)
class Option:
    name: str
    field: FieldInfo

    @functools.cached_property
    def _facts(self) -> list[Any]:
        return [*_walk(self.field), *_walk(self.field.annotation)]

    def _first(self, test: Callable[[Any], bool], default: Any = None) -> Any:
        return next(filter(test, self._facts), default)

    @property
    def shown(self) -> Shown:
        return self._first(lambda fact: isinstance(fact, Shown), Shown())

    @property
    def model(self) -> Model | None:
        return self._first(lambda fact: isinstance(fact, Model))

    @property
    def public_name(self) -> str:
        """As an API argument. Its flag has dashes for the underscores."""
        return self.shown.name or self.name

    @property
    def flag(self) -> str:
        return f"--{self.public_name.replace('_', '-')}"

    @property
    def description(self) -> str:
        return self.field.description or ""

    @property
    def help(self) -> str:
        """With the default, unless that is empty or the description words it better."""
        is_plain = self.default and isinstance(self.default, str | int | float | Path)
        if not is_plain or "(default:" in self.description:
            return self.description
        return f"{self.description} (default: {'on' if self.default is True else self.default})"

    @property
    def default(self) -> Any:
        return None if self.field.is_required() else self.field.default

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self._first(lambda fact: get_origin(fact) is Literal))

    @property
    def value_type(self) -> type:
        """Of the value, or of each item: int, float, bool, str, or Path for a picture."""
        return self._first(lambda fact: isinstance(fact, type) and fact in _EXPECTED, str)

    @property
    def group(self) -> "type[Options] | None":
        """The class of its items, if they have options of their own."""
        return self._first(lambda fact: isinstance(fact, type) and issubclass(fact, Options))

    @property
    def is_picture(self) -> bool:
        return self.value_type is Path

    @property
    def is_list(self) -> bool:
        return Ellipsis in self._facts

    @property
    def bounds(self) -> tuple[float, float] | None:
        low = self._first(lambda fact: hasattr(fact, "ge"))
        high = self._first(lambda fact: hasattr(fact, "le"))
        return (low.ge, high.le) if low and high else None

    @property
    def most_items(self) -> int | None:
        return getattr(self._first(lambda fact: hasattr(fact, "max_length")), "max_length", None)

    @property
    def metavar(self) -> str | None:
        if self.choices:
            return None  # argparse lists them
        return self.shown.metavar or ("X" if self.model else _METAVARS.get(self.value_type))

    @property
    def expected(self) -> str:
        """What one value, or one item, must be."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        within = " from {} to {}".format(*self.bounds) if self.bounds else ""
        return _EXPECTED[self.value_type] + within


def picture_label(name: str) -> str:
    """What a sentence calls a picture's field, as the page does."""
    return {"image": "picture", "control image": "control picture"}.get(name, name)


def _walk(annotation: Any) -> Iterator[Any]:
    """An annotation, and every type and constraint inside it."""
    yield annotation
    inner = annotation.metadata if isinstance(annotation, FieldInfo) else get_args(annotation)
    if isinstance(annotation, pydantic.ValidateAs):
        inner = [annotation.from_type]
    for item in inner:
        yield from _walk(item)


class Options:
    """The base of pydantic dataclasses that refuse a wrong value with a BadInput naming it."""

    label: ClassVar[str] = ""  # before a field's name, in messages

    @classmethod
    @functools.cache
    def options(cls) -> dict[str, Option]:
        fields: dict[str, FieldInfo] = vars(cls)["__pydantic_fields__"]
        return {name: Option(name, field) for name, field in fields.items()}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _as_its_choice(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        option = cls.options()[str(info.field_name)]
        return option.shown.spelling(value) if isinstance(value, str) and option.choices else value

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _explained(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(data)
        except pydantic.ValidationError as error:
            raise BadInput(cls._complaint(error.errors()[0])) from None

    @classmethod
    def _complaint(cls, error: Any) -> str:
        name, *inside = error["loc"] or [None]
        if isinstance(name, int) and name < len(cls.options()):  # a positional argument
            name = list(cls.options())[name]
        shown = reprlib.repr(error["input"])
        if (option := cls.options().get(name)) is None:
            known = ", ".join(cls.options())
            if name is None:
                return (
                    f"The value {shown} is not a {cls.label.strip() or 'request'}. One has {known}."
                )
            return f"The name {reprlib.repr(name)} is not a {cls.label}option. Use {known}."
        label = f"{cls.label}{name}".replace("_", " ")
        item = inside[0] if inside and isinstance(inside[0], int) else None
        if option.is_picture and (error["type"] == "missing" or error["input"] is None):
            return f"The {picture_label(label)} is missing. Add {option.description}."
        if error["type"] == "missing" and not inside:
            return f"The {label} is missing. Give it as {option.expected}."
        if option.is_list and error["type"] == "too_long":
            return f"There are {len(error['input'])} {label}. Use at most {option.most_items}."
        if (item is None or error["type"] == "missing") and (option.is_list or option.shown.parts):
            return f"The value of {label} is {shown}. Use {option.shown.expected or 'a list'}."
        if option.is_list and item is not None:  # one item, as its flag and argument are named
            label = option.public_name.replace("_", " ")
        if option.shown.parts and item is not None:
            label = f"{label} {option.shown.parts[item]}"
        if option.choices:
            return f"The {label} {shown} is unknown. Use {option.expected}."
        return f"The value of {label} is {shown}. Use {option.expected}."
