"""How much more host memory this process and its children can take before one is killed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# By cgroup version: its folder, the files of the limit and the usage, and the prefix of its counts.
_V2 = "", "memory.max", "memory.current", ""
_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def available_bytes() -> int:
    """A container sees the whole machine's memory, so its own limit counts too."""
    return min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> Iterator[int]:
    """For each limit on this process's group, or on one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return  # not Linux
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, *names = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        # A container may have its own group mounted as the top one, so the others can be missing.
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                yield _room(root / "sys/fs/cgroup" / mount / group, *names)


def _room(group: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # The usage includes the file cache, which gives way.
    cache = sum(int(counts.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
    return max(0, limit - usage + cache)
