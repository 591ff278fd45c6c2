"""Profiles and layouts on disk: those that ship with the app, and those made on this machine."""

import contextlib
import functools
import hashlib
import json
import threading
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import cachetools
from pydantic import TypeAdapter, ValidationError

from shardstudio import drafts
from shardstudio.models.shapes import Shapes
from shardstudio.planning.cost.profile import Design, Profile, Subject
from shardstudio.settings import ASSETS, cache_dir

SHIPPED = ASSETS / "profiles.zip"
_LIBRARIES = ("diffusers", "torch", "transformers")
_INDEX = "index.json"
_Key = Subject | Design


@dataclass(frozen=True)
class ShippedConfig:
    """Published files spell one configuration in many ways: with defaults, or without them."""

    class_name: str
    config_json: str  # as the catalog spells it
    settings: dict[str, Any]  # all that the class then has
    required: tuple[str, ...]  # those that it does not get by default

    def is_spelt(self, spelt: Mapping[str, Any]) -> bool:
        config = flattened(spelt)

        def agrees(key: str) -> bool:
            return (config[key] or None) == (self.settings[key] or None)

        known = config.keys() & self.settings.keys()  # the class ignores the others
        return known >= set(self.required) and all(map(agrees, known))


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """With a key such as "text_config.hidden_size" for each setting of an inner model."""
    flat = dict(config)
    for outer, inner in config.items():
        if outer.endswith("_config") and isinstance(inner, Mapping):
            flat |= {f"{outer}.{key}": value for key, value in flat.pop(outer).items()}
    return flat


@dataclass(frozen=True)
class _Index:
    versions: dict[str, str]
    configs: list[ShippedConfig]


_JSON: dict[type, TypeAdapter[Any]] = {
    Subject: TypeAdapter(Profile),
    Design: TypeAdapter(dict[str, tuple[int, ...]]),
}
_INDEX_JSON = TypeAdapter(_Index)
_recent: cachetools.LRUCache[_Key, Any] = cachetools.LRUCache(maxsize=256)
_recent_lock = threading.Lock()


def find(subject: Subject) -> Profile | None:
    return _find(subject)


def find_layout(design: Design) -> Shapes | None:
    return _find(design)


def _find(key: _Key) -> Any:
    with _recent_lock:
        if found := _recent.get(key) or shipped(key) or _cached(key):
            _recent[key] = found
        return found


def keep(key: _Key, found: Profile | Shapes) -> None:
    with _recent_lock:
        _recent[key] = found
    # If this fails, it is traced again at the next start.
    with contextlib.suppress(OSError), drafts.replacing(_cache_path(key)) as draft:
        draft.write_bytes(_JSON[type(key)].dump_json(found))


def shipped(key: _Key) -> Any:
    """Also None if other versions of the libraries are installed, whose code may differ."""
    archive, index = _shipped()
    if index.versions != library_versions():
        return None
    config = json.loads(key.config_json)
    for known in index.configs:
        if known.class_name == key.class_name and known.is_spelt(config):
            name = _file_name(replace(key, config_json=known.config_json))
            with contextlib.suppress(KeyError):
                return _JSON[type(key)].validate_json(archive.read(name))
    return None


def ship(
    profiles: Mapping[Subject, Profile],
    layouts: Mapping[Design, Shapes],
    configs: Sequence[ShippedConfig],
) -> None:
    found: list[tuple[_Key, object]] = [*profiles.items(), *layouts.items()]
    files = {_file_name(key): _JSON[type(key)].dump_json(value) for key, value in found}
    files[_INDEX] = _INDEX_JSON.dump_json(_Index(library_versions(), list(configs)))
    with zipfile.ZipFile(SHIPPED, "w") as archive:
        for name, content in sorted(files.items()):
            # A ZipInfo has a fixed date, so the same profiles give the same file.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def _cached(key: _Key) -> Any:
    try:
        return _JSON[type(key)].validate_json(_cache_path(key).read_bytes())
    except (OSError, ValidationError):
        return None


@functools.cache
def library_versions() -> dict[str, str]:
    """Without torch's build, such as +cu126, which changes no shape."""
    return {name: metadata.version(name).partition("+")[0] for name in _LIBRARIES}


@functools.cache
def _shipped() -> tuple[zipfile.ZipFile, _Index]:
    archive = zipfile.ZipFile(SHIPPED)
    return archive, _INDEX_JSON.validate_json(archive.read(_INDEX))


def _cache_path(key: _Key) -> Path:
    # A change to the tracer changes the shipped profiles, so they stand for its version.
    checksums = [member.CRC for member in _shipped()[0].infolist()]
    return cache_dir() / "profiles" / _digest([library_versions(), checksums]) / _file_name(key)


def _file_name(key: _Key) -> str:
    return f"{key.class_name}-{_digest(vars(key))}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
