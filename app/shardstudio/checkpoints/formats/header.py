"""What a file says of how its weights are kept: the tensors beside them, and ComfyUI's recipes."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardstudio.checkpoints.files.headers import Entry, read_metadata
from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.errors import printable

MARKER = ".comfy_quant"
ROTATION_GROUPS = 256, 64, 16, 4  # powers of four. The first is ComfyUI's default.
_MOST_JSON_BYTES = 4096
_READ = {"format", "convrot", "convrot_groupsize", "full_precision_matrix_mult", "params"}
_SHOWN_BY_SHAPES = {"per_row", "group_size", "block_size", "orig_dtype", "orig_shape"}


class Unsupported(Exception):
    """Its text names a quantisation."""


class Recipe(NamedTuple):
    """How ComfyUI's file says that one layer is kept."""

    name: str
    group: int = 0  # the columns that were rotated together, if any were
    wants_unpacking: bool = False  # its maker found that it suffers from narrow arithmetic


@dataclass
class Header:
    path: Path
    entries: Mapping[str, Entry]
    weights: list[str]  # the keys that no format names as a companion

    def beside(self, key: str, *suffixes: str) -> Entry | None:
        """The tensor of a weight's layer whose name ends in one of the suffixes."""
        layer = key.removesuffix(".weight")
        keys = (layer + suffix for suffix in suffixes if layer != key)
        return next((self.entries[key] for key in keys if key in self.entries), None)

    def json_bytes(self, entry: Entry) -> bytes:
        with self.path.open("rb") as file:
            file.seek(entry.start)
            return file.read(min(entry.end - entry.start, _MOST_JSON_BYTES))

    def refuse_unknown_scales(self, key: str, scheme: str) -> None:
        if unknown := self._unknown_scales.get(key):
            raise Unsupported(f"{scheme} with scales of an unknown kind, such as {unknown}")

    def recipe(self, key: str) -> Recipe | None:
        """The metadata may name a layer without the prefix that the file gives its network."""
        layer = key.removesuffix(".weight")
        if layer == key:
            return None
        listed = next((self._listed[end] for end in _ends(layer) if end in self._listed), None)
        marked = self._marked.get(layer)
        if listed and marked and (listed.name, listed.group) != (marked.name, marked.group):
            raise incomplete(self.path.name, f"it gives two different recipes for {layer}")
        return marked or listed

    @property
    def recipes(self) -> list[Recipe]:
        return [*self._marked.values(), *self._listed.values()]

    @functools.cached_property
    def _marked(self) -> dict[str, Recipe]:
        return {
            key.removesuffix(MARKER): _recipe(self._parsed(self.json_bytes(entry), key))
            for key, entry in self.entries.items()
            if key.endswith(MARKER)
        }

    @functools.cached_property
    def _listed(self) -> dict[str, Recipe]:
        name = "_quantization_metadata"
        stated = self._parsed(read_metadata(self.path).get(name, "{}"), name)
        if not isinstance(layers := stated.get("layers", {}), dict):
            raise incomplete(self.path.name, f"its {name} cannot be read")
        listed = {
            layer: _recipe(own if isinstance(own, dict) else {"format": own})
            for layer, own in layers.items()
        }
        recipes = *listed.values(), *self._marked.values()
        if stated.get("convrot") and not any(recipe.group for recipe in recipes):
            raise Unsupported("rotated values (convrot), with no word of which layers")
        return listed

    def _parsed(self, text: str | bytes, name: str) -> dict[str, Any]:
        try:
            return {**json.loads(text)}
        except (ValueError, TypeError, RecursionError):
            raise incomplete(self.path.name, f"its {name} cannot be read") from None

    @functools.cached_property
    def _unknown_scales(self) -> dict[str, str]:
        """By the key of their layer's weight."""
        scales = (key for key in reversed(self.weights) if "scale" in key.rpartition(".")[2])
        return {key.rpartition(".")[0].removesuffix(".weight") + ".weight": key for key in scales}


def _recipe(stated: Mapping[str, Any]) -> Recipe:
    """A setting that is not known here may be a step without which the layer draws noise."""
    nested, name = stated.get("params") or {}, _shown(stated.get("format", "an unnamed recipe"))
    if not isinstance(nested, dict):
        raise Unsupported(f"{name} with params that cannot be read")
    settings = {**nested, **stated}
    for setting in sorted(settings.keys() - _READ - _SHOWN_BY_SHAPES):
        if settings[setting]:
            raise Unsupported(f"{name} with {_shown(setting)}")
    group = 0
    if settings.get("convrot"):
        group = settings.get("convrot_groupsize", ROTATION_GROUPS[0])
        if "convrot_groupsize" not in settings and settings.get("group_size", group) != group:
            raise Unsupported(f"{name} with a group_size that may be its rotation's")
        if group not in ROTATION_GROUPS:
            raise Unsupported(f"{name} rotated in groups of {_shown(group)}")
    return Recipe(name, int(group), bool(settings.get("full_precision_matrix_mult")))


def _shown(value: object) -> str:
    return printable(str(value)[:60])


def _ends(layer: str) -> Iterator[str]:
    while layer:
        yield layer
        layer = layer.partition(".")[2]
