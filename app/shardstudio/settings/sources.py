"""Makes Settings from flags, then ``SHARD_`` variables, then the TOML file."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardstudio.errors import BadInput
from shardstudio.settings import (
    OPTIONS,
    Hardware,
    Limits,
    Settings,
    config_file,
    default_config_file,
    forms,
)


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
    file = config_file.read(path).unwrap() if has_file else {}
    file.pop("version", None)
    tab_choices = {
        name: _read_table(file.pop(name), f"{path} [{name}]")
        for name in (config_file.REAL_TABLE, config_file.VIRTUAL_TABLE)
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
