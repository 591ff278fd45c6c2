"""Profiles on disk: those that ship with the app, and those that were traced on this machine."""

import contextlib
import functools
import hashlib
import json
import os
import threading
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import cachetools
from pydantic import TypeAdapter, ValidationError

from app.planning.profile import Profile, Subject
from app.settings import ASSETS, cache_dir

SHIPPED = ASSETS / "profiles.zip"
_LIBRARIES = ("diffusers", "peft", "torch", "transformers")
_INDEX = "index.json"


@dataclass(frozen=True)
class ShippedConfig:
    """Published files spell one configuration in many ways: with defaults, or without them."""

    class_name: str
    config_json: str  # as the catalog spells it
    settings: dict[str, Any]  # all that the class then has
    required: tuple[str, ...]  # those that it does not get by default

    def is_spelt(self, config: Mapping[str, Any]) -> bool:
        def agrees(key: str) -> bool:
            return (config[key] or None) == (self.settings[key] or None)

        known = config.keys() & self.settings.keys()  # the class ignores the others
        return known >= set(self.required) and all(map(agrees, known))


@dataclass(frozen=True)
class _Index:
    versions: dict[str, str]
    configs: list[ShippedConfig]


_PROFILE_JSON, _INDEX_JSON = TypeAdapter(Profile), TypeAdapter(_Index)
_recent: cachetools.LRUCache[Subject, Profile] = cachetools.LRUCache(maxsize=256)
_recent_lock = threading.Lock()


def find(subject: Subject) -> Profile | None:
    with _recent_lock:
        if profile := _recent.get(subject) or shipped(subject) or _cached(subject):
            _recent[subject] = profile
        return profile


def keep(subject: Subject, profile: Profile) -> None:
    with _recent_lock:
        _recent[subject] = profile
    path = _cache_path(subject)
    with contextlib.suppress(OSError):  # it is traced again at the next start
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        draft.write_bytes(_PROFILE_JSON.dump_json(profile))
        draft.replace(path)


def shipped(subject: Subject) -> Profile | None:
    """Also None if other versions of the libraries are installed, whose code may differ."""
    archive, index = _shipped()
    if index.versions != library_versions():
        return None
    config = json.loads(subject.config_json)
    for known in index.configs:
        if known.class_name == subject.class_name and known.is_spelt(config):
            name = _file_name(replace(subject, config_json=known.config_json))
            with contextlib.suppress(KeyError):
                return _PROFILE_JSON.validate_json(archive.read(name))
    return None


def ship(profiles: Mapping[Subject, Profile], configs: Sequence[ShippedConfig]) -> None:
    files = {
        _file_name(subject): _PROFILE_JSON.dump_json(profile)
        for subject, profile in profiles.items()
    }
    files[_INDEX] = _INDEX_JSON.dump_json(_Index(library_versions(), list(configs)))
    with zipfile.ZipFile(SHIPPED, "w") as archive:
        for name, content in sorted(files.items()):
            # A ZipInfo has a fixed date, so the same profiles give the same file.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def _cached(subject: Subject) -> Profile | None:
    try:
        return _PROFILE_JSON.validate_json(_cache_path(subject).read_bytes())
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


def _cache_path(subject: Subject) -> Path:
    # A change to the tracer changes the shipped profiles, so they stand for its version.
    checksums = [member.CRC for member in _shipped()[0].infolist()]
    return cache_dir() / "profiles" / _digest([library_versions(), checksums]) / _file_name(subject)


def _file_name(subject: Subject) -> str:
    return f"{subject.class_name}-{_digest(vars(subject))}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
