"""Keeps the Hardware tab's choices over a restart. They hold for the page, and no other command."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from shardstudio.errors import BadInput
from shardstudio.settings import LABELS, OPTIONS, Hardware, Settings, default_config_file, sources
from shardstudio.settings.sources import REAL_TABLE, TAB_SETTINGS, VIRTUAL_TABLE, variable_of
from shardstudio.units import exact_text

_NAMING_CARDS = ("pin", "cap", "gpus")
_saving = threading.Lock()


def restore_hardware(
    settings: Settings, check: Callable[[Hardware], object], warn: Callable[[str], None]
) -> Settings:
    """``check`` raises BadInput for cards that are not there. Such choices are left out."""
    stored = settings.tab_choices.get(_table_name(settings), {})
    stored = {name: value for name, value in stored.items() if name not in _overridden(settings)}

    def without(names: tuple[str, ...]) -> Hardware:
        return replace(settings.hardware, **{n: v for n, v in stored.items() if n not in names})

    def obstacle(names: tuple[str, ...]) -> str | None:
        try:
            check(without(names))
        except BadInput as error:
            return str(error)
        return None

    # As few as possible are left out. If that never helps, the fault is not a stored choice's.
    subsets = (s for count in range(4) for s in itertools.combinations(_NAMING_CARDS, count))
    left_out = next((names for names in subsets if obstacle(names) is None), ())
    if left_out:
        labels = " and ".join(f'"{LABELS[name]}"' for name in left_out)
        warn(
            f"The Hardware tab's stored choice of {labels} is not used. "
            f"{obstacle(())} Press Apply in that tab, or change {_path(settings)}."
        )
    return replace(settings, hardware=without(left_out), hardware_before_tab=settings.hardware)


def save_hardware(settings: Settings, hardware: Hardware) -> str:
    """Stores what the tab has changed, and returns a sentence or two for the owner.

    ``settings`` are those that the page started with. A file that cannot be written, or that has
    been spoilt since, is left as it is and raises a StudioError.
    """
    path, name = _path(settings), _table_name(settings)
    before = settings.hardware_before_tab or settings.hardware
    changed = [key for key in TAB_SETTINGS if not _same(key, hardware, before)]
    # A flag holds for one run: it is not stored, and it does not erase what it hides.
    hidden = _overridden(settings)
    choices = {k: v for k, v in settings.tab_choices.get(name, {}).items() if k in hidden}
    choices |= {key: getattr(hardware, key) for key in changed}
    with _saving:
        exists = os.path.exists(path)  # noqa: PTH110 - Path.exists raises for a closed folder
        document = sources.read_file(path) if exists else tomlkit.document()
        if choices or name in document:
            _update(document, name, choices)
            sources.write_file(path, document)
    message = "They are kept over a restart."
    if outranked := [OPTIONS[key] for key in changed if key in hidden]:
        names = ", ".join(f"{option.flag} or {variable_of(option.name)}" for option in outranked)
        message += f" A start with {names} overrides them again."
    return message


def _path(settings: Settings) -> Path:
    return settings.config or default_config_file()


def _table_name(settings: Settings) -> str:
    return VIRTUAL_TABLE if settings.virtual_gpus else REAL_TABLE


def _overridden(settings: Settings) -> frozenset[str]:
    """The settings that a flag or a variable gave."""
    return settings.given - settings.from_file


def _same(key: str, first: Hardware, second: Hardware) -> bool:
    if key == "gpus":  # the tab lists them in order
        return sorted(first.gpus or ()) == sorted(second.gpus or ())
    return getattr(first, key) == getattr(second, key)


def _update(document: tomlkit.TOMLDocument, name: str, choices: Mapping[str, Any]) -> None:
    if "version" not in document:
        document["version"] = sources.FILE_VERSION
    if name not in document:
        document[name] = tomlkit.table()
    for key in TAB_SETTINGS:
        table: Any = document.get(name)
        if key in choices:
            table[key] = _as_toml(key, choices[key])
        elif key in table:
            del table[key]


def _as_toml(key: str, value: Any) -> Any:
    if key == "gpus":
        return "all" if value is None else list(value)
    if key == "cap":
        value = {str(index): exact_text(size_bytes) for index, size_bytes in value.items()}
    if not isinstance(value, Mapping):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table
