"""Makes Planners, with the traced profiles of their networks."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence

from shardstudio.checkpoints import Stack
from shardstudio.engine.fleet.processes import WorkerFailed, ask_once, never
from shardstudio.errors import ModelError
from shardstudio.planning import Host, Planner, Workload
from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Profile, Subject
from shardstudio.protocol import Trace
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
    """Those that are not stored are traced in a process of their own, since that needs torch."""
    if not all(map(profile_store.find, subjects)):
        with _tracing:
            if missing := tuple(s for s in dict.fromkeys(subjects) if not profile_store.find(s)):
                traced = _trace(missing, virtual, abandon)
                for subject, profile in zip(missing, traced, strict=True):
                    profile_store.keep(subject, profile)
    return [*filter(None, map(profile_store.find, subjects))]


def _trace(
    subjects: tuple[Subject, ...], virtual: bool, abandon: Callable[[], bool]
) -> list[Profile]:
    try:
        return ask_once(Trace(subjects), _HANG_SECONDS, abandon=abandon, virtual=virtual)
    except WorkerFailed as error:  # which would be taken for the failure of a loaded pipeline
        raise ModelError(str(error)) from None
