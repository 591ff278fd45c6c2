"""What has been measured of a machine, and the file in which it is kept between starts."""

import contextlib
import hashlib
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, PlainSerializer, TypeAdapter

from shardstudio import drafts
from shardstudio.machine import monitor
from shardstudio.planning import Host, Link
from shardstudio.planning.hardware.cards import CardSpeeds, Measured, Trial
from shardstudio.settings import cache_dir

_FILE_VERSION = 4
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


# Stored as a list of pairs, since the keys of a JSON object can only be text.
_Table = Annotated[
    dict[_Key, _Value],
    BeforeValidator(lambda pairs: dict(_hashable(pairs))),
    PlainSerializer(lambda table: list(table.items())),
]


@dataclass
class Speeds:
    """Losing them costs a few seconds."""

    cards: _Table[int, CardSpeeds] = field(default_factory=dict)
    links: _Table[tuple[int, int], Link] = field(default_factory=dict)
    # By the cards, and whether NCCL had peer access.
    collectives: _Table[tuple[frozenset[int], bool], Measured] = field(default_factory=dict)
    no_peer_access: bool = False
    corrections: _Table[Trial, Measured] = field(default_factory=dict)
    failed_kernels: _Table[tuple[int, str], str] = field(default_factory=dict)  # by card and name

    def updated(self, newer: "Speeds") -> "Speeds":
        return Speeds(
            self.cards | newer.cards,
            self.links | newer.links,
            self.collectives | newer.collectives,
            self.no_peer_access or newer.no_peer_access,
            self.corrections | newer.corrections,
            self.failed_kernels | newer.failed_kernels,
        )


def speeds_file(host: Host) -> Path | None:
    """Another card, slot, driver or library gives another file. Only NVML can tell them."""
    if any(monitor.read(card.uuid).free_bytes is None for card in host.cards):
        return None
    cards = [(c.uuid, c.name, c.total_bytes, monitor.slot(c.uuid or "")) for c in host.cards]
    versions = [metadata.version(name) for name in ("torch", "comfy-kitchen")]
    machine = _FILE_VERSION, monitor.driver_version(), versions, cards
    return cache_dir() / f"speeds-{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.json"


def load_speeds(path: Path) -> Speeds:
    try:
        return TypeAdapter(Speeds).validate_json(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return Speeds()


def save_speeds(path: Path, speeds: Speeds) -> None:
    # If this fails, they are measured again next time.
    with contextlib.suppress(OSError), drafts.replacing(path) as draft:
        draft.write_bytes(TypeAdapter(Speeds).dump_json(speeds))
