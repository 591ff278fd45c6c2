"""An endpoint's arguments, made from the fields of a request, and the way back to those fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.data_classes import FileData

from shardstudio.errors import BadInput
from shardstudio.requests.options import Option, Options
from shardstudio.requests.tasks import Request

_ORDINALS = ("", "second_", "third_", "fourth_", "fifth_", "sixth_", "seventh_", "eighth_")
_COMPONENTS = {str: gr.Textbox, int: gr.Number, float: gr.Number, bool: gr.Checkbox, Path: gr.File}
_EMPTY: dict[Any, tuple[Any, ...]] = {gr.Textbox: ("",), gr.JSON: ([], {})}


@dataclass(frozen=True)
class Argument:
    name: str
    component: Any  # the class from which Gradio documents its type
    default: Any = None
    required: bool = False

    def check_upload(self, value: Any) -> None:
        """Gradio would answer anything else in the place of a file with an empty error."""
        if self.component is not gr.File or value is None:
            return
        try:
            FileData.model_validate(value, context={"validate_meta": True})
        except (ValueError, TypeError, AttributeError):
            raise BadInput(
                f"The argument {self.name} must be an uploaded file. In Python, give it as "
                'handle_file("picture.png").'
            ) from None

    def is_left_out(self, value: Any) -> bool:
        return value is None or value in _EMPTY.get(self.component, ())


def arguments_of(
    holder: type[Options], first: Sequence[str] = (), *more: type[Options]
) -> list[Argument]:
    """Those named in ``first``, the holder's own, those that every task has, and ``more``."""
    options = list(holder.options().values())
    if issubclass(holder, Request):
        options.sort(key=lambda option: option.name in Request.options())
    options += (option for other in more for option in other.options().values())

    def place(argument: Argument) -> tuple[int, bool]:
        index = first.index(argument.name) if argument.name in first else len(first)
        return index, not argument.required

    return sorted((argument for option in options for argument in _arguments(option)), key=place)


def fields_of(holder: type[Options], sent: Mapping[str, Any]) -> dict[str, Any]:
    """From the arguments as they were sent. The fields check their own values."""
    fields: dict[str, Any] = {}
    for name, option in holder.options().items():
        given = {
            argument.name: Path(value["path"]) if argument.component is gr.File else value
            for argument in _arguments(option)
            if not argument.is_left_out(value := sent[argument.name])
        }
        if group := _spread_group(option):
            fields[name] = list(_items(option, group, given))
        elif given:
            is_spread = option.is_list and (option.is_picture or name == "prompts")
            fields[name] = list(given.values()) if is_spread else next(iter(given.values()))
    return fields


def _arguments(option: Option) -> Iterator[Argument]:
    if group := _spread_group(option):
        # The first item has an argument for each field. A later one has its pictures and an object.
        yield from (_single(inner, required=False) for inner in group.options().values())
        for ordinal in _ordinals(option)[1:]:
            for picture in _pictures(group):
                yield Argument(ordinal + picture.public_name, gr.File)
            yield Argument(ordinal + _item_name(option, group), gr.JSON)
    elif option.name == "prompts":  # a call has one
        yield Argument(option.public_name, gr.Textbox, option.default[0])
    elif option.is_list and option.is_picture:
        yield from (Argument(n + option.public_name, gr.File) for n in _ordinals(option))
    elif option.is_list or (option.shown.parts and not option.shown.as_text):
        yield Argument(option.name, gr.JSON, required=option.field.is_required())
    else:
        yield _single(option, option.field.is_required())


def _single(option: Option, required: bool) -> Argument:
    component = gr.Textbox if option.shown.as_text else _COMPONENTS[option.value_type]
    return Argument(option.public_name, component, option.default, required)


def _items(option: Option, group: type[Options], given: Mapping[str, Any]) -> Iterator[Any]:
    inner = group.options()
    first = {name: given[o.public_name] for name, o in inner.items() if o.public_name in given}
    # Clients send the defaults. False equals 0, but is not one.
    if any(value is False or value != inner[name].default for name, value in first.items()):
        yield first
    shared_pictures = {name: value for name, value in first.items() if inner[name].is_picture}
    # Never a picture: its text would name a file on the server.
    allowed = [name for name in inner if not inner[name].is_picture]
    for ordinal in _ordinals(option)[1:]:
        name = ordinal + _item_name(option, group)
        item = given.get(name, {})
        if not (isinstance(item, dict) and set(item) <= set(allowed)):
            raise BadInput(
                f"The argument {name} must be an object with any of {', '.join(allowed)}."
            )
        _check_item(name, group, item)
        pictures = {
            picture.name: given[ordinal + picture.public_name]
            for picture in _pictures(group)
            if ordinal + picture.public_name in given
        }
        if item or pictures:
            yield shared_pictures | pictures | item


def _check_item(argument: str, group: type[Options], item: Mapping[str, Any]) -> None:
    """By itself, so that a complaint is not taken to be about the first item."""
    try:
        group(**{picture.name: Path() for picture in _pictures(group)}, **item)
    except BadInput as error:
        raise BadInput(f"In {argument}: {error}") from None


def _spread_group(option: Option) -> type[Options] | None:
    """The class of its items, if they are spread over several arguments."""
    return None if option.shown.as_text else option.group


def _pictures(group: type[Options]) -> list[Option]:
    return [option for option in group.options().values() if option.is_picture]


def _ordinals(option: Option) -> tuple[str, ...]:
    return _ORDINALS[: option.most_items]


def _item_name(option: Option, group: type[Options]) -> str:
    return group.label.strip().lower().replace(" ", "_") or option.name
