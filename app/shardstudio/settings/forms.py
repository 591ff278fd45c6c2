"""How people write each kind of setting: as text, or as one of TOML's own values.

A reader passes on what it does not recognise, and the field's type then refuses it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shardstudio.errors import BadInput
from shardstudio.requests.options import Option, Shown
from shardstudio.units import MIB, parse_bytes, parse_cards

Reader = Callable[[Any], Any]
# These two mark a field: the other commands lack its flag, and its flag may be given again.
SERVE_ONLY, REPEATS = "serve only", "repeats"
VIRTUAL_GPU_BYTES = 256 * MIB
_SWITCH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_EXPECTED = {bool: "true or false (or 1 or 0)", str: "text, in quotes", Path: "a path, in quotes"}


def read(option: Option, written: Any) -> Any:
    """The checked value. Raises BadInput."""
    reader = option.shown.read or (_word if option.choices else _READERS[option.value_type])
    declared: Any = option.field.rebuild_annotation()
    try:
        # Strict, so that `port = true` is not port 1. The reader has read all text by then.
        return TypeAdapter(declared).validate_python(reader(written), strict=True)
    except (ValueError, TypeError):
        raise BadInput(complaint(option, written)) from None


def complaint(option: Option, value: Any) -> str:
    """Secrets are not repeated. Nor are tables, as a misplaced line may have joined one."""
    by_type = ", ".join(option.choices) or _EXPECTED.get(option.value_type, option.expected)
    remedy = f"Use {option.shown.expected or by_type}."
    if not option.field.repr or not isinstance(value, str | int | float):
        return f"{option.name} is not valid. {remedy}"
    shown = str(value).lower() if isinstance(value, bool) else repr(value)
    return f"{option.name} {shown} is {'unknown' if option.choices else 'not valid'}. {remedy}"


def _from_text(parse: Callable[[str], Any]) -> Reader:
    return lambda value: parse(value) if isinstance(value, str) else value


_word = _from_text(lambda text: text.strip().lower())
_whole = _from_text(int)


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return tuple(item.strip() for item in value.split(",") if item.strip())
    return tuple(value) if isinstance(value, list) else value


def _switch(value: Any) -> Any:
    return _SWITCH_WORDS.get(_word(str(value)), value)


def _size(value: Any) -> Any:
    # A bare 20 could mean bytes or GiB, so the file needs the unit just as a flag does.
    return parse_bytes(str(value)) if isinstance(value, str | int | float) else value


def _gpus(value: Any) -> Any:
    if _word(value) == "all":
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


def folders(value: Any) -> Any:
    """A variable separates them as PATH does, unless a folder's own name has that character."""
    if isinstance(value, str):
        is_one = os.path.isdir(os.path.expanduser(value))  # noqa: PTH111, PTH112
        value = [value] if is_one else list(filter(None, value.split(os.pathsep)))
    if not isinstance(value, list | tuple):
        value = [] if value is None else [value]
    return tuple(dict.fromkeys(map(_from_text(_path), value)))


def _cards(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int) for item in items):
        raise ValueError
    return parse_cards(",".join(map(str, items)), VIRTUAL_GPU_BYTES)


def _pairs(read_key: Reader, read_value: Reader) -> Reader:
    def read(value: Any) -> Any:
        if isinstance(value, str):
            value = dict(item.split("=") for item in _items(value))
        if not isinstance(value, dict):
            return value
        return {read_key(key.strip()): read_value(item) for key, item in value.items()}

    return read


def _form(metavar: str, expected: str, reader: Reader) -> Shown:
    return Shown(metavar=metavar, expected=expected, read=reader)


_READERS: dict[type, Reader] = {
    bool: _switch,
    int: _whole,
    float: _from_text(float),
    str: _from_text(str),
    Path: _from_text(_path),
}
SIZE = _form("SIZE", "an amount of memory, such as 24GiB", _size)
GPUS = _form("0,2", "GPU numbers such as 0,2, or all", _gpus)
CARDS = _form("N[xSIZE]", "a count of GPUs, or cards such as 2x512MiB", _cards)
CAPS = _form("GPU=SIZE,...", "GPU numbers with sizes, such as 0=20GiB", _pairs(int, _size))
PINS = _form(
    "COMPONENT=GPU,...", "components with GPU numbers, such as vae=1", _pairs(_word, _whole)
)
LOGIN = _form("USER:PASSWORD", "the form USER:PASSWORD", _from_text(_login))
FOLDERS = _form("DIR", "a path, in quotes, or a list of them", folders)
KEYS = _form("SECRET,...", "a list of keys", _items)
NAMES = _form("X,...", "a list of names", _items)
