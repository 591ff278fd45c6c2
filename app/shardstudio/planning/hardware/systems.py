"""What an operating system changes for a plan, where that cannot be found out."""

from dataclasses import replace

from shardstudio.planning.hardware.cards import NO_NCCL, Card, Host
from shardstudio.system import System
from shardstudio.units import GIB

_KEPT_SHARE = 0.05  # of a card, an estimate of what Windows keeps back. It is at least a GiB.
# With one, as many cards report on Windows, sending and receiving take turns.
_COPY_ENGINES = {"linux": 2, "wsl": 1, "windows": 1}


def usual_driver_bytes(card: Card, system: System) -> int | None:
    """What the display driver lets one process keep on the card."""
    if system == "linux":
        return None
    return card.total_bytes - max(GIB, int(_KEPT_SHARE * card.total_bytes))


def on_system(host: Host, system: System) -> Host:
    """Under another system, its cards count as assumed ones."""
    if system == host.system:
        return host

    def moved(card: Card) -> Card:
        engines = _COPY_ENGINES[system] / _COPY_ENGINES[host.system]
        return replace(
            card,
            uuid=None,
            pinned_bytes_per_second=engines * card.pinned_bytes_per_second,
            driver_bytes=usual_driver_bytes(card, system) if host.backend == "cuda" else None,
        )

    return replace(
        host,
        cards=tuple(map(moved, host.cards)),
        system=system,
        no_collectives=NO_NCCL if system == "windows" else None,
        has_triton=system != "windows",
        commit_room_bytes=None,
    )
