"""What is known of a network without loading it: its traced profile, for Planners, and its layout.

What is not stored is worked out in a process of its own, since that needs torch.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachetools import LRUCache

from shardstudio.checkpoints import Part, Stack
from shardstudio.checkpoints.files.locate import locate
from shardstudio.checkpoints.hub.download import missing_files
from shardstudio.checkpoints.hub.sources import version_of
from shardstudio.engine.fleet.processes import WorkerFailed, ask_once, never
from shardstudio.errors import ModelError
from shardstudio.models.shapes import Shapes
from shardstudio.planning import Host, Planner, Workload
from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Design, Profile, Subject, config_json
from shardstudio.protocol import Outline, Trace
from shardstudio.settings import Hardware

_HANG_SECONDS = 300  # for one network, which takes a few seconds
_tracing = threading.Lock()  # so that two questions about a new model start one process


def planner(
    stack: Stack,
    work: Workload,
    host: Host,
    hardware: Hardware,
    ceiling_bytes: Mapping[int, int] | None = None,
    abandon: Callable[[], bool] = never,
) -> Planner:
    """``ceiling_bytes`` bounds a GPU's budget, after an out-of-memory error.

    A model that is new to this machine is traced first, until ``abandon`` says otherwise.
    """
    profiles = functools.partial(_profiles_of, virtual=host.backend == "vgpu", abandon=abandon)
    return Planner(stack, work, host, hardware, profiles, ceiling_bytes)


def _profiles_of(
    subjects: Sequence[Subject], virtual: bool, abandon: Callable[[], bool]
) -> list[Profile]:
    if not all(map(profile_store.find, subjects)):
        with _tracing:
            if missing := tuple(s for s in dict.fromkeys(subjects) if not profile_store.find(s)):
                traced = _ask(Trace(missing), virtual, abandon)
                for subject, profile in zip(missing, traced, strict=True):
                    profile_store.keep(subject, profile)
    return [*filter(None, map(profile_store.find, subjects))]


def _ask(question: Trace | Outline, virtual: bool, abandon: Callable[[], bool] = never) -> Any:
    try:
        return ask_once(question, _HANG_SECONDS, abandon=abandon, virtual=virtual)
    except WorkerFailed as error:  # which would be taken for the failure of a loaded pipeline
        raise ModelError(str(error)) from None


class Layouts:
    """The names and shapes of a model's weights, and whether its files have them all."""

    def __init__(self, virtual: bool) -> None:
        self._virtual = virtual
        self._building = threading.Lock()  # so that two questions start one process
        self._checked: LRUCache[object, tuple[str, ...]] = LRUCache(64)

    def of(self, stack: Stack, components: Iterable[str]) -> dict[str, Shapes]:
        designs = {name: _design(stack.networks[name]) for name in components}
        with self._building:
            if missing := tuple({d for d in designs.values() if not profile_store.find_layout(d)}):
                built = _ask(Outline(missing), self._virtual)
                for design, layout in zip(missing, built, strict=True):
                    profile_store.keep(design, layout)
            return {name: profile_store.find_layout(d) or {} for name, d in designs.items()}

    def check(self, stack: Stack) -> Iterator[str]:
        """Raises ModelError for a file that is here but would not load. Yields notices."""
        here = {name: p for name, p in stack.networks.items() if p.files and not missing_files([p])}
        for name, layout in self.of(stack, here).items():
            part = here[name]
            key = _design(part), part.prefix, *map(functools.partial(_version, part), part.files)
            with self._building:
                notices = self._checked.get(key)
            if notices is None:
                is_strict = name == stack.denoiser or name in stack.controlnets
                notices = tuple(_check(part, layout, is_strict))
                with self._building:
                    self._checked[key] = notices
            yield from notices


def _check(part: Part, layout: Shapes, uses_all: bool) -> Iterator[str]:
    shapes = {key: weight.shape for key, weight in part.stored().items()}
    used = {location.key for location in locate(part, layout, shapes).values()}
    others = ("text_encoders.", "vae.")  # beside a denoiser that has no prefix
    unused = [k for k, s in shapes.items() if k not in used and s[1:] and not k.startswith(others)]
    if unused and uses_all:
        yield (
            f"{part.name} has {len(unused)} weights that no layer takes, such as {unused[0]}. They "
            "are left out, so the picture may not be what its maker meant."
        )


def _design(part: Part) -> Design:
    return Design(part.class_name, config_json(part.config))


def _version(part: Part, file: str) -> object:
    assert part.source is not None
    path = part.source.path(file)
    return path, version_of(path.stat())
