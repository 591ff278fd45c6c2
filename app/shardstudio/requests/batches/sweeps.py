"""A sweep: one setting, and the values to try. None of them needs another model loaded."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from shardstudio.errors import BadInput
from shardstudio.requests.options import Option
from shardstudio.requests.tasks import Request

MOST_SWEEPS, MOST_VALUES = 2, 50
LORA_WEIGHT = "lora_weight"
# They have their own way, hold commas, or need another load.
_NOT_SWEPT = ("prompts", "count", "negative_prompt", "model_variant")
_SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class _Target(NamedTuple):
    path: str  # in the request; in a list, it is the first item
    option: Option


def sweepable(task: type[Request]) -> dict[str, _Target]:
    """By the setting's name in the API."""
    found = {}
    for name, option in task.options().items():
        if group := option.group:
            for inner in filter(_is_plain, group.options().values()):
                public = LORA_WEIGHT if name == "loras" else inner.public_name
                found[public] = _Target(f"{name}.0.{inner.name}", inner)
        elif _is_plain(option):
            found[option.public_name] = _Target(name, option)
    return found


def _is_plain(option: Option) -> bool:
    has_parts = option.shown.parts and not option.shown.as_text
    return not (option.model or option.is_picture or has_parts or option.name in _NOT_SWEPT)


@dataclass(frozen=True)
class Sweep:
    name: str
    values: tuple[Any, ...]

    @classmethod
    def parse(cls, task: type[Request], text: str) -> Self:
        """NAME=A,B,C. The request's own field checks each value later."""
        name, equals, listed = text.partition("=")
        name, known = name.strip().lower().replace("-", "_").replace(" ", "_"), sweepable(task)
        if not equals:
            raise BadInput(
                f"The sweep {reprlib.repr(text)} has no values. Write it as steps=10,20,30."
            )
        if name not in known:
            offered = ", ".join(known).replace("_", "-")
            raise BadInput(f"{reprlib.repr(name)} cannot be swept. Use one of {offered}.")
        texts = [item.strip() for item in listed.split(",") if item.strip()]
        if not 1 <= len(texts) <= MOST_VALUES:
            raise BadInput(
                f"The sweep of {title_of(name)} has {len(texts)} values. Give 1 to {MOST_VALUES}, "
                "with commas between them."
            )
        values = tuple(_value(name, known[name].option, item) for item in texts)
        if len(set(values)) < len(values):  # as 0,5 and 0,7 would be read
            raise BadInput(
                f"The sweep of {title_of(name)} has a value twice. Give each once, and write "
                "decimals with a point, as in 0.5,0.7."
            )
        return cls(name, values)

    @property
    def title(self) -> str:
        return title_of(self.name)

    def label(self, value: Any) -> str:
        return f"{self.title} {value:g}" if isinstance(value, float) else f"{self.title} {value}"


def as_typed(name: str, values: Iterable[Any]) -> str:
    """What ``Sweep.parse`` reads."""
    return f"{name}={','.join(map(str, values))}"


def title_of(name: str) -> str:
    return name.replace("_", " ").replace("lora", "LoRA")


def _value(name: str, option: Option, text: str) -> Any:
    if option.shown.as_text:
        return text
    if option.choices:
        return option.shown.spelling(text)
    try:
        return _SWITCHES[text.lower()] if option.value_type is bool else option.value_type(text)
    except (KeyError, ValueError):
        raise BadInput(
            f"The sweep of {title_of(name)} has {reprlib.repr(text)}. Use {option.expected}, with "
            "commas between the values."
        ) from None
