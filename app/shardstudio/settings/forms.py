"""How people write each kind of setting: as text, or as one of TOML's own values.

A reader passes on what it does not recognise, and the field's type then refuses it.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardstudio.errors import BadInput
from shardstudio.units import parse_bytes, parse_cards

Reader = Callable[[Any], Any]
_SWITCH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Form:
    metavar: str | None  # None for a switch
    expected: str  # finishes the sentence "Use ..."
    read: Reader = lambda value: value
    choices: tuple[str, ...] = ()
    repeats: bool = False  # its flag may be given again


def _from_text(parse: Callable[[str], Any]) -> Reader:
    return lambda value: parse(value) if isinstance(value, str) else value


def _word(text: str) -> str:
    return text.strip().lower()


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return tuple(item.strip() for item in value.split(",") if item.strip())
    return tuple(value) if isinstance(value, list) else value


def _switch(value: Any) -> Any:
    return _SWITCH_WORDS.get(_word(str(value)), value)


def _size(value: Any) -> Any:
    # A bare 20 could mean bytes or GiB, so the file needs the unit just as a flag does.
    return parse_bytes(str(value)) if isinstance(value, str | int | float) else value


_whole = _from_text(int)


def _gpus(value: Any) -> Any:
    if _from_text(_word)(value) == "all":
        return None
    indices = _items(value) if isinstance(value, str | list) else [value]
    return tuple(dict.fromkeys(_whole(index) for index in indices))


def _login(text: str) -> tuple[str, str]:
    user, _, password = text.partition(":")
    if not (user and password):
        raise ValueError
    return user, password


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        home = Path(text).parts[0]
        raise BadInput(f"the home folder '{home}' was not found. Write the whole path.") from None


def _folders(value: Any) -> Any:
    """A variable separates them as PATH does, unless a folder's own name has that character."""
    if isinstance(value, str):
        is_one = os.path.isdir(os.path.expanduser(value))  # noqa: PTH111, PTH112
        value = [value] if is_one else list(filter(None, value.split(os.pathsep)))
    folders = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(dict.fromkeys(map(_from_text(_path), folders)))


def text(metavar: str) -> Form:
    return Form(metavar, "text, in quotes")


def path(metavar: str) -> Form:
    return Form(metavar, "a path, in quotes", _from_text(_path))


def whole(metavar: str) -> Form:
    return Form(metavar, "a whole number", _whole)


def number(metavar: str) -> Form:
    return Form(metavar, "a number", _from_text(float))


def one_of(choices: tuple[str, ...]) -> Form:
    return Form("|".join(choices), ", ".join(choices), _from_text(_word), choices)


def cards(default_bytes: int) -> Form:
    def read(value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int) for item in items):
            raise ValueError
        return parse_cards(",".join(map(str, items)), default_bytes)

    return Form("N[xSIZE]", "a count of GPUs, or cards such as 2x512MiB", read)


def _pairs(read_key: Reader, read_value: Reader) -> Reader:
    def read(value: Any) -> Any:
        if isinstance(value, str):
            value = dict(item.split("=") for item in _items(value))
        if not isinstance(value, dict):
            return value
        return {read_key(key.strip()): read_value(item) for key, item in value.items()}

    return read


SWITCH = Form(None, "true or false (or 1 or 0)", _switch)
SIZE = Form("SIZE", "an amount of memory, such as 24GiB", _size)
GPUS = Form("0,2", "GPU numbers such as 0,2, or all", _gpus)
CAPS = Form("GPU=SIZE,...", "GPU numbers with sizes, such as 0=20GiB", _pairs(int, _size))
PINS = Form(
    "COMPONENT=GPU,...", "components with GPU numbers, such as vae=1", _pairs(_word, _whole)
)
LOGIN = Form("USER:PASSWORD", "the form USER:PASSWORD", _from_text(_login))
FOLDERS = Form("DIR", "a path, in quotes, or a list of them", _folders, repeats=True)
NAMES = Form("X,...", "a list of names", _items)
