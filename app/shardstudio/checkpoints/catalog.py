"""Known checkpoints and their recommended settings, from each family's catalog.toml."""

import functools
import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any, NamedTuple

from pydantic import TypeAdapter, with_config

from shardstudio import models
from shardstudio.families import FAMILIES
from shardstudio.settings import ASSETS


class HubFile(NamedTuple):
    repo: str
    file: str
    size_bytes: int
    form: str | None = None  # of a GGUF file's matrices


@with_config(extra="forbid")
@dataclass(frozen=True)
class Entry:
    name: str
    family: str | None  # None if it serves them all
    kind: str  # one of a family's kinds, or controlnet, vae, or that of a small model
    title: str
    repo: str  # a Hub id, or a demo model's folder in the assets
    licence: str
    # Component -> key in architectures.json, for planning without the Hub.
    architecture: Mapping[str, str] = field(default_factory=dict)
    # By component, for a model that is made of single files.
    files: Mapping[str, HubFile] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # as its folder would give them
    gated: bool = False
    parameter_bytes: int | Mapping[str, int] = 2  # in its files, or by component where not 2
    # By component: those in its files that are never loaded, but are downloaded.
    unloaded_parameters: Mapping[str, int] = field(default_factory=dict)
    demo: bool = False
    steps: int | None = None
    guidance: float | None = None
    strength: float | None = None  # for inpainting
    vae: str | None = None  # replaces the checkpoint's own
    # Control map -> (scale, end). The first also stands for the maps that are not listed.
    controls: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    is_union: bool = False  # a ControlNet that takes several kinds of map

    @property
    def usual_map(self) -> str:
        return next(iter(self.controls))

    def size_bytes(self, component: str, parameters: int) -> int:
        each = self.parameter_bytes
        return parameters * (each if isinstance(each, int) else each.get(component, 2))

    def control(self, preprocess: str) -> tuple[float, float]:
        return self.controls.get(preprocess) or self.controls[self.usual_map]


_ENTRY = TypeAdapter(Entry)
_FOLDERS = {family.name: family.folder for family in FAMILIES} | {None: files(models)}


def _read() -> Iterator[Entry]:
    for family, folder in _FOLDERS.items():
        for name, fields in tomllib.loads((folder / "catalog.toml").read_text("utf-8")).items():
            entry = _ENTRY.validate_python({"name": name, "family": family, **fields})
            yield replace(entry, repo=str(ASSETS / entry.repo)) if entry.demo else entry


CATALOG = {entry.name: entry for entry in _read()}


def find(reference: str) -> Entry | None:
    """By name or by Hub id."""
    return next((e for e in CATALOG.values() if reference in (e.name, e.repo)), None)


def default(*kinds: str, family: str | None = None, demo: bool = False) -> Entry:
    """The first entry of the first kind that has one. A real model stands in for a missing demo."""
    entries = [entry for kind in kinds for entry in CATALOG.values() if entry.kind == kind]
    entries = [entry for entry in entries if entry.family == family] or entries
    return next((entry for entry in entries if entry.demo == demo), entries[0])


def recommended(reference: str, kind: str, family: str | None = None) -> Entry:
    """The entry whose settings suit this model: its own, or else its kind's default."""
    entry = find(reference)
    return entry if entry and entry.kind == kind else default(kind, family=family)


def alike(reference: str, kind: str, options: Mapping[str, Any]) -> Entry:
    """As ``recommended``, where a kind has both distilled models and others."""
    entries = (entry for entry in (find(reference), *CATALOG.values()) if entry)
    is_distilled = bool(options.get("is_distilled"))
    same = (e for e in entries if bool(e.options.get("is_distilled")) == is_distilled)
    return next((entry for entry in same if entry.kind == kind), default(kind))


@functools.cache
def architectures() -> dict[str, dict[str, Any]]:
    """Constructor arguments of the catalog's models, each with its ``_class_name``."""
    texts = ((folder / "architectures.json").read_text("utf-8") for folder in _FOLDERS.values())
    return {key: config for text in texts for key, config in json.loads(text).items()}
