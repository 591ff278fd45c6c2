"""Makes Planners, with the traced profiles of their networks."""

from collections.abc import Mapping

from app.checkpoints import Stack
from app.planning import Host, Planner, Workload
from app.settings import Hardware


def planner(
    stack: Stack,
    work: Workload,
    host: Host,
    hardware: Hardware,
    ceiling_bytes: Mapping[int, int] | None = None,
) -> Planner:
    """``ceiling_bytes`` bounds a GPU's budget, after an out-of-memory error."""
    return Planner(stack, work, host, hardware, ceiling_bytes)
