"""Finds out what GPUs there are, and how much memory other programs hold."""

from collections.abc import Callable
from dataclasses import replace

from shardstudio import system
from shardstudio.engine.fleet.processes import ask_once, never
from shardstudio.machine import builds, monitor, ram, windows
from shardstudio.planning import Card, Host, assumed
from shardstudio.planning.hardware.systems import on_system, usual_driver_bytes
from shardstudio.protocol import Found, Probe
from shardstudio.settings import Settings
from shardstudio.settings.forms import VIRTUAL_GPU_BYTES


def probe(settings: Settings, abandon: Callable[[], bool] = never) -> Found:
    virtual = bool(settings.virtual_gpus)
    return ask_once(Probe(), settings.hang_seconds, abandon=abandon, virtual=virtual)


def detect(
    settings: Settings, *, fallback_bytes: int = VIRTUAL_GPU_BYTES, found: Found | None = None
) -> tuple[Settings, Host]:
    """Without a GPU that torch can use: two virtual ones, and settings for the demo models."""
    fault = None
    if not settings.virtual_gpus:
        found = found or probe(settings)
        if any(not card.unusable for card in found.host.cards):
            host = replace(found.host, memory_bytes=ram.available_bytes())
            return settings, with_free_memory(host)
        fault = _fault(found, settings.visible_gpus)
        settings = replace(settings, virtual_gpus=(fallback_bytes,) * 2, demo=True)
    virtual = on_system(assumed(settings.virtual_gpus, "vgpu"), system.name())
    return settings, replace(virtual, memory_bytes=ram.available_bytes(), fault=fault)


def _fault(found: Found, visible: str | None) -> str | None:
    if found.host.cards:
        return found.host.cards[0].unusable
    cards, driver = monitor.cards(), monitor.driver_version()
    if not (cards and driver) or visible in ("", "-1"):  # those two hide the cards on purpose
        return None
    return builds.unseen_gpus(cards, found.build, driver, visible)


def with_free_memory(host: Host, occupied: frozenset[int] = frozenset()) -> Host:
    """Cards that our own workers occupy keep their earlier figure, as NVML cannot tell us apart."""
    cards = tuple(card if card.index in occupied else _read(card, host) for card in host.cards)
    memory, room = host.memory_bytes, windows.commit_room_bytes()
    # What our workers hold comes back when they make way.
    if memory is not None:
        memory = max(ram.available_bytes(), memory if occupied else 0)
    if room is not None and occupied:
        room = max(room, host.commit_room_bytes or 0)
    return replace(host, cards=cards, memory_bytes=memory, commit_room_bytes=room)


def _read(card: Card, host: Host) -> Card:
    if (free := monitor.read(card.uuid).free_bytes) is not None:
        card = replace(card, used_bytes=max(0, card.total_bytes - free))
    if host.backend != "cuda":
        return card
    budget = windows.budget_bytes(card.adapter) if card.adapter else None
    return replace(card, driver_bytes=budget or usual_driver_bytes(card, host.system))
