"""The profiles that ship with the app: all that a catalog model's plan can ask for."""

import contextlib
import dataclasses
import inspect
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardstudio.checkpoints import Part, Selection, Stack, catalog, describe
from shardstudio.errors import StudioError
from shardstudio.families import family_of
from shardstudio.planning.cost.profile import Design, Profile, Subject, config_json, stack_profiles
from shardstudio.planning.cost.profile_store import ShippedConfig, flattened
from shardstudio.planning.precision import SIZES
from shardstudio.runtime.weights import loading


def catalog_profiles(profile_of: Callable[[Subject], Profile]) -> dict[Subject, Profile]:
    found: dict[Subject, Profile] = {}

    def profiles(subjects: Sequence[Subject]) -> list[Profile]:
        found.update({s: profile_of(s) for s in subjects if s not in found})
        return [found[subject] for subject in subjects]

    for stack, dtype in itertools.product(_catalog_stacks(), SIZES):
        stack_profiles(stack, dict.fromkeys(stack.networks, dtype), profiles)
    return found


def _catalog_stacks() -> Iterator[Stack]:
    """Each model alone, and with each ControlNet and VAE that suits it."""
    entries = catalog.CATALOG.values()
    for model in (entry.name for entry in entries if family_of(entry.kind)):
        yield describe(Selection(model))
        selections = [Selection(model, (e.name,)) for e in entries if e.kind == "controlnet"]
        selections += [Selection(model, vae=e.name) for e in entries if e.kind == "vae"]
        for selection in selections:
            with contextlib.suppress(StudioError):
                yield describe(selection)


def catalog_designs() -> list[Design]:
    """Whole, as their files have them."""
    parts = (part for stack in _catalog_stacks() for part in stack.networks.values())
    return sorted({Design(part.class_name, config_json(part.config)) for part in parts})


def configs_of(subjects: Iterable[Subject]) -> list[ShippedConfig]:
    traced = {Design(subject.class_name, subject.config_json) for subject in subjects}
    designs = sorted(traced.union(catalog_designs()))
    return [_shipped_config(design.class_name, design.config_json) for design in designs]


def _shipped_config(class_name: str, stated_json: str) -> ShippedConfig:
    stated = json.loads(stated_json)
    model = loading.build(Part(class_name, stated))
    if hasattr(model, "config_class"):  # transformers'
        settings = model.config.to_dict()
        defaults = _defaults(model.config_class)
    else:
        settings = model.config
        defaults = {k: p.default for k, p in inspect.signature(type(model)).parameters.items()}
    settings, stated, defaults = map(
        flattened, (json.loads(config_json(settings)), stated, defaults)
    )
    required = (
        key for key in stated if key in settings and _differ(stated[key], defaults.get(key))
    )
    return ShippedConfig(class_name, stated_json, settings, tuple(required))


def _defaults(config_class: Any) -> dict[str, Any]:
    own = {field.name: field.default for field in dataclasses.fields(config_class)}
    return own | {name: _defaults(inner) for name, inner in config_class.sub_configs.items()}


def _differ(stated: Any, default: Any) -> bool:
    return stated != (list(default) if isinstance(default, tuple) else default)
