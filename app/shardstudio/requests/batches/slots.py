"""A request's pictures by slot, which is a path such as ``mask`` or ``controls.0.image``."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from shardstudio.requests.options import Options, PictureSource

Holder = TypeVar("Holder", bound=Options)


def pictures_of(holder: Options) -> dict[str, PictureSource]:
    """The one that gives the result its shape comes first."""
    found = dict(slots_in(type(holder), vars(holder)))
    return dict(sorted(found.items(), key=lambda item: item[0] != "init_image"))


def slots_in(holder: type[Options], values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """From a request's fields, checked or not. Empty slots are left out."""
    for name, option in holder.options().items():
        if (value := values.get(name)) is None:
            continue
        if option.is_picture and option.is_list:
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value) if item)
        elif option.is_picture:
            yield name, value
        elif (group := option.group) and not option.shown.as_text:
            for index, item in enumerate(value):
                inner = slots_in(group, item if isinstance(item, Mapping) else vars(item))
                yield from ((f"{name}.{index}.{slot}", picture) for slot, picture in inner)


def with_slots(holder: Holder, values: Mapping[str, Any]) -> Holder:
    """A copy with other values at these paths. They are checked together."""
    return _changed(holder, {tuple(slot.split(".")): value for slot, value in values.items()})


def fields_with(fields: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a request's fields, before they are checked."""
    return _changed(dict(fields), {tuple(slot.split(".")): v for slot, v in values.items()})


def role_of(slot: str) -> str:
    """What a message calls it."""
    name = slot.rpartition(".")[2]
    return "image" if name.isdecimal() else name.replace("_", " ")


def _changed(node: Any, changes: Mapping[tuple[str, ...], Any]) -> Any:
    if () in changes:
        return changes[()]

    def below(key: str, child: Any) -> Any:
        own = {path[1:]: value for path, value in changes.items() if path[0] == key}
        return _changed(child, own) if own else child

    if isinstance(node, list | tuple):
        return [below(str(index), item) for index, item in enumerate(node)]
    fields = node if isinstance(node, dict) else vars(node)
    changed = {key: below(key, fields.get(key)) for key in {path[0] for path in changes}}
    return node | changed if isinstance(node, dict) else replace(node, **changed)
