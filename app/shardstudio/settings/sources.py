"""Makes Settings from flags, then ``SHARD_`` variables, then the TOML file."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter, ValidationError, create_model
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from shardstudio.errors import BadInput
from shardstudio.settings import config_file
from shardstudio.settings.fields import OPTIONS, Hardware, Limits, Settings
from shardstudio.settings.option import Option, options_of
from shardstudio.settings.paths import default_config_file


def _as_written(option: Option) -> Any:
    """A type that reads the option's form, and then checks its field's own type and bounds."""

    def checked(value: Any) -> Any:
        declared: Any = Annotated[(option.field.annotation, *option.field.metadata)]
        try:
            # Strict, so that `port = true` is not port 1. The form has read all text by then.
            return TypeAdapter(declared).validate_python(option.form.read(value), strict=True)
        except BadInput as error:
            raise ValueError(str(error)) from None
        except (ValueError, TypeError):
            raise ValueError(option.complaint(value)) from None

    # Any, so that a variable arrives as text: read as JSON, a key of `null` would be no key.
    return Annotated[Any, AfterValidator(checked)]


def _merged(
    flags: Mapping[str, Any], environment: Mapping[str, str], file: Mapping[str, Any], where: str
) -> dict[str, Any]:
    """The checked value of each setting that any source gives. ``where`` names the file."""
    variables = {o.variable: environment[o.variable] for o in _in_environment(environment)}

    class Sources(BaseSettings):
        model_config = SettingsConfigDict(env_prefix="SHARD_", validate_default=False)

        @classmethod
        def settings_customise_sources(
            cls, settings_cls: type[BaseSettings], *_: Any, **__: Any
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            from_variables = EnvSettingsSource(settings_cls)
            from_variables.env_vars = {name.lower(): text for name, text in variables.items()}
            from_flags = InitSettingsSource(settings_cls, dict(flags))
            return from_flags, from_variables, InitSettingsSource(settings_cls, dict(file))

    fields: dict[str, Any] = {name: (_as_written(option), None) for name, option in OPTIONS.items()}
    try:
        merged = create_model("Written", __base__=Sources, **fields)()
    except ValidationError as error:
        problem = error.errors()[0]
        option = OPTIONS[str(problem["loc"][0])]
        if option.name in flags:
            source = option.flag
        elif option.variable in variables:
            source = option.variable
        else:
            source = f"{where}, key {option.name}"
        raise BadInput(f"{source}: {problem['ctx']['error']}") from None
    return {name: getattr(merged, name) for name in merged.model_fields_set}


def _in_environment(environment: Mapping[str, str]) -> list[Option]:
    """An empty variable counts as unset."""
    return [option for option in OPTIONS.values() if environment.get(option.variable)]


def load(flags: Mapping[str, Any], environment: Mapping[str, str] = os.environ) -> Settings:
    """Flags and variables are given as the text that the user typed."""
    flags = {name: flags[name] for name in OPTIONS if flags.get(name) is not None}
    typed = _merged(flags, environment, {}, "")
    path = typed.get("config") or default_config_file()
    # A config folder that is absent or closed to us, as in many containers, has no file.
    has_file = "config" in typed or os.path.isfile(path)  # noqa: PTH113
    file = config_file.read(path).unwrap() if has_file else {}
    file.pop("version", None)
    tab_choices = {
        name: _merged({}, {}, file.pop(name), f"{path} [{name}]")
        for name in (config_file.REAL_TABLE, config_file.VIRTUAL_TABLE)
        if name in file
    }
    values = _merged(flags, environment, file, str(path)) if file else dict(typed)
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
        return group(**{name: values.pop(name) for name in options_of(group) if name in values})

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
