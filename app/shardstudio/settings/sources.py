"""Makes Settings from flags, then ``SHARD_`` variables, then the TOML file.

That file is read and written with its comments. docs/settings.md describes the format.
"""

import difflib
import itertools
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from shardstudio import drafts
from shardstudio.errors import BadInput, StudioError
from shardstudio.settings import OPTIONS, Hardware, Limits, Settings, default_config_file, forms

FILE_VERSION = 1
# Apart, since a cap that suits a virtual GPU would leave nothing of a real one.
REAL_TABLE, VIRTUAL_TABLE = "hardware_tab", "hardware_tab_virtual"
TAB_SETTINGS = tuple(name for name in Hardware.settings() if name != "reserve")
_KEYS = ("version", REAL_TABLE, VIRTUAL_TABLE, *(name for name in OPTIONS if name != "config"))
_MAX_CHARACTERS = 2**20


def variable_of(name: str) -> str:
    return f"SHARD_{name.upper()}"


def _read(name: str, written: Any, source: str) -> Any:
    try:
        return forms.read(OPTIONS[name], written)
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None


def _read_table(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    return {name: _read(name, written, f"{where}, key {name}") for name, written in table.items()}


def load(flags: Mapping[str, Any], environment: Mapping[str, str] = os.environ) -> Settings:
    """Flags and variables are given as the text that the user typed."""
    typed = {}
    for name, option in OPTIONS.items():
        if flags.get(name) is not None:
            typed[name] = _read(name, flags[name], option.flag)
        elif text := environment.get(variable_of(name)):  # an empty one counts as unset
            typed[name] = _read(name, text, variable_of(name))
    path = typed.get("config") or default_config_file()
    # A config folder that is absent or closed to us, as in many containers, has no file.
    has_file = "config" in typed or os.path.isfile(path)  # noqa: PTH113
    file = read_file(path).unwrap() if has_file else {}
    file.pop("version", None)
    tab_choices = {
        name: _read_table(file.pop(name), f"{path} [{name}]")
        for name in (REAL_TABLE, VIRTUAL_TABLE)
        if name in file
    }
    values = (
        _read_table({name: file[name] for name in file if name not in typed}, str(path)) | typed
    )
    given, from_file = frozenset(values), frozenset(values.keys() - typed.keys())
    for name in from_file:
        if isinstance(values[name], Path):  # the file must mean the same from any folder
            values[name] = path.parent / values[name]
    if "models_dir" in from_file:
        values["models_dir"] = tuple(path.parent / folder for folder in values["models_dir"])
    for folder in itertools.filterfalse(os.path.isdir, values.get("models_dir", ())):
        source = f"{path}, key models_dir" if "models_dir" in from_file else "--models-dir"
        raise BadInput(f"{source}: {folder} is not a folder. Give the folder of your models.")

    def take(group: Any) -> Any:
        return group(**{name: values.pop(name) for name in group.settings() if name in values})

    return Settings(
        hardware=take(Hardware),
        limits=take(Limits),
        given=given,
        from_file=from_file,
        tab_choices=tab_choices,
        visible_gpus=environment.get("CUDA_VISIBLE_DEVICES"),
        **_of_a_space(environment) | values,
    )


def _of_a_space(environment: Mapping[str, str]) -> dict[str, Any]:
    return {"host": "0.0.0.0", "on_space": True} if environment.get("SPACE_ID") else {}


def naming_the_file(message: str, settings: Settings) -> str:
    """A refusal that speaks of a setting from the file also says where that is."""
    names = sorted(settings.from_file & set(re.findall(r"\w[\w-]*", message)))
    if not names:
        return message
    return f"{message} {settings.config or default_config_file()} sets {', '.join(names)}."


def read_file(path: Path) -> tomlkit.TOMLDocument:
    """Checks the syntax, the version and the keys. The values are checked by their fields."""
    # Without a final line end, a key that is added later would join the last line.
    document = _parsed(path, _text(path).removesuffix("\n") + "\n")
    content = document.unwrap()
    version = content.get("version", FILE_VERSION)
    if type(version) is not int or version < 1:
        raise BadInput(f"{path}: version is not valid. Write version = {FILE_VERSION}.")
    if version > FILE_VERSION:
        raise BadInput(f"{path}: version {version} is from a newer release. Upgrade Shard Studio.")
    _check_keys(f"{path}", content, _KEYS)
    for name in (REAL_TABLE, VIRTUAL_TABLE):
        if not isinstance(content.get(name, {}), dict):
            raise BadInput(f"{path}: {name} is not a table. Remove it, or write [{name}].")
        _check_keys(f"{path} [{name}]", content.get(name, {}), TAB_SETTINGS)
    for name in ("cap", "pin"):
        if isinstance(content.get(name), dict):
            _check_placement(f"{path} [{name}]", content[name])
    return document


def write_file(path: Path, document: tomlkit.TOMLDocument) -> None:
    try:
        _replace(Path(os.path.realpath(path)), document.as_string())  # a link stays a link
    except OSError as error:
        raise StudioError(
            f"{path} cannot be written: {error.strerror}. Make it and its folder writable, or "
            "start with --config and another file."
        ) from None


def _replace(path: Path, text: str) -> None:
    """The file is whole at every moment. A new one is private, as it may get a password."""
    exists = path.exists()
    if exists and not (path.is_file() and os.access(path, os.W_OK)):
        raise OSError(0, "it is read-only, or not a plain file")
    newline = "\r\n" if exists and b"\r\n" in path.read_bytes() else "\n"
    with drafts.replacing(path, 0o600) as draft:
        draft.write_text(text, encoding="utf-8", newline=newline)
        if exists:
            shutil.copymode(path, draft)


def _text(path: Path) -> str:
    not_text = BadInput(f"{path} is not UTF-8 text under 1 MiB, as TOML must be. Save it as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise BadInput(
            f"{path} cannot be read: {error.strerror}. Give --config or SHARD_CONFIG a TOML file "
            "that exists; it may be empty."
        ) from None
    except UnicodeError:
        raise not_text from None
    if len(text) > _MAX_CHARACTERS or "\0" in text:
        raise not_text
    return text


def _parsed(path: Path, text: str) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        # The library's own message is left out, since it may quote part of a password.
        where = f"{path}"
        if isinstance(error, ParseError):
            line = "".join(text.splitlines()[error.line - 1 : error.line])
            key = line.partition("=")[0].strip()
            where += f", line {error.line}" + (f" ({key})" if key in _KEYS else "")
        raise BadInput(
            f"{where}: this is not valid TOML. Write each key once, as key = value, with text in "
            "quotes and a Windows path in 'single quotes'."
        ) from None


def _check_keys(where: str, keys: Collection[str], known: Collection[str]) -> None:
    _check_placement(where, [key for key in keys if key not in known])
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it, or see --help."
            raise BadInput(f"{where}: {key!r} is not a setting of this file. {remedy}")


def _check_placement(where: str, keys: Iterable[str]) -> None:
    """A line that is added at the end of a file joins its last table."""
    for key in keys:
        if key in _KEYS:
            raise BadInput(f"{where}: {key} does not belong here. Move it above the first [table].")
