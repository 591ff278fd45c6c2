"""What has been measured on this machine, kept between starts. Losing it costs a few seconds."""

import contextlib
import hashlib
import json
import math
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from shardstudio import drafts
from shardstudio.machine import monitor
from shardstudio.planning import Host, Link
from shardstudio.planning.hardware.cards import CardSpeeds, Trial
from shardstudio.settings import cache_dir

_VERSION = 2


@dataclass
class Speeds:
    cards: dict[int, CardSpeeds] = field(default_factory=dict)
    links: dict[tuple[int, int], Link] = field(default_factory=dict)
    # By the cards, and whether NCCL had peer access.
    collectives: dict[tuple[frozenset[int], bool], float] = field(default_factory=dict)
    no_peer_access: bool = False
    corrections: dict[Trial, float] = field(default_factory=dict)

    def updated(self, newer: "Speeds") -> "Speeds":
        return Speeds(
            self.cards | newer.cards,
            self.links | newer.links,
            self.collectives | newer.collectives,
            self.no_peer_access or newer.no_peer_access,
            self.corrections | newer.corrections,
        )


def path_for(host: Host) -> Path | None:
    """Another card, slot, driver or torch gives another file. Without NVML none can be told."""
    if any(monitor.read(card.uuid).free_bytes is None for card in host.cards):
        return None
    cards = [(c.uuid, c.name, c.total_bytes, monitor.slot(c.uuid or "")) for c in host.cards]
    machine = _VERSION, monitor.driver_version(), metadata.version("torch"), cards
    return cache_dir() / f"speeds-{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.json"


def load(path: Path) -> Speeds:
    try:
        stored = json.loads(path.read_bytes())
        return Speeds(
            {int(card): CardSpeeds(*map(_rate, rates)) for card, *rates in stored["cards"]},
            {(a, b): Link(bool(sound), _rate(rate)) for a, b, sound, rate in stored["links"]},
            {(frozenset(c), peer): _rate(rate) for c, peer, rate in stored["collectives"]},
            bool(stored["no_peer_access"]),
            {(f, s, frozenset(c)): _rate(ratio) for f, s, c, ratio in stored["corrections"]},
        )
    except (OSError, ValueError, KeyError, TypeError):
        return Speeds()


def save(path: Path, speeds: Speeds) -> None:
    stored = {
        "cards": [(card, *rates) for card, rates in speeds.cards.items()],
        "links": [(*pair, x.sound, x.bytes_per_second) for pair, x in speeds.links.items()],
        "collectives": [(sorted(c), peer, rate) for (c, peer), rate in speeds.collectives.items()],
        "no_peer_access": speeds.no_peer_access,
        "corrections": [(f, s, sorted(c), x) for (f, s, c), x in speeds.corrections.items()],
    }
    # If this fails, they are measured again next time.
    with contextlib.suppress(OSError), drafts.replacing(path) as draft:
        draft.write_text(json.dumps(stored))


def _rate(value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(value)
    return float(value)
