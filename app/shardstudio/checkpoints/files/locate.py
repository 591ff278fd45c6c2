"""Finds each weight of a network in its files. A plan does so first, and then the worker."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardstudio.checkpoints.stack import Part
from shardstudio.errors import ModelError
from shardstudio.families import NETWORK_CLASSES
from shardstudio.models.network import Origin
from shardstudio.models.shapes import Shapes


class Location(NamedTuple):
    key: str
    rows: tuple[range, ...]  # none if it is the whole tensor
    transposed: bool = False


def locate(part: Part, layout: Shapes, shapes: Shapes) -> dict[str, Location]:
    """By key of the model's ``layout``. ``shapes`` are those of the part's files."""
    names, located = NETWORK_CLASSES[part.class_name].origins(layout), {}
    for key, shape in layout.items():
        path, _, attribute = key.rpartition(".")
        options = (option for origin in names[path] for option in _options(origin, attribute))
        location, rows = next((o for o in options if o[0].key in shapes), (None, 0))
        if location is None:
            raise _mismatch(part, f"{_file_key(names, key, shapes)} is missing")
        found, wanted = shapes[location.key], (rows, *shape[1:])
        is_table = attribute != "weight" and found == (math.prod(wanted),)  # of a few vectors
        if not is_table and _sides(found[::-1] if location.transposed else found) != _sides(wanted):
            raise _mismatch(part, f"{location.key} is {found}, not {wanted}")
        located[key] = location._replace(rows=()) if location.rows == (range(rows),) else location
    return located


def _sides(shape: tuple[int, ...]) -> list[int]:
    """Files differ in the sides of one: a convolution may have one pixel, or one frame."""
    return [side for side in shape if side != 1]


def _options(origin: Origin, attribute: str) -> Iterator[tuple[Location, int]]:
    if not origin.name:  # a parameter of the model itself
        yield Location(attribute, origin.rows), origin.total_rows
    ends = [f".{attribute}", f"_{attribute}"]
    if attribute == "weight":
        ends.append(".scale")
    if attribute != "bias":
        ends.append("")
    for end in ends:
        # OpenCLIP keeps its projection as a bare matrix, which it multiplies from the other side.
        transposed = origin.name + end == "text_projection"
        yield Location(origin.name + end, origin.rows, transposed), origin.total_rows


def _file_key(names: Mapping[str, list[Origin]], key: str, shapes: Shapes) -> str:
    """In the naming that the file seems to use."""
    path, _, attribute = key.rpartition(".")
    has_own_names = 2 * sum(f"{path}.weight" in shapes for path in names) > len(names)
    return f"{names[path][0 if has_own_names else min(1, len(names[path]) - 1)].name}.{attribute}"


def _mismatch(part: Part, fault: str) -> ModelError:
    if not part.single_file:
        return ModelError(
            f"{part.name} does not match the configuration of its {part.class_name}: {fault}. "
            "Download or copy it again."
        )
    return ModelError(
        f"{part.name} holds a {part.class_name} that is incomplete, or of another design: {fault}. "
        "Use another release of it, or give a base with the same design."
    )
