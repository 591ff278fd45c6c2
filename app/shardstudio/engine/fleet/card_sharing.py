"""How loaded pipelines share the cards. Neither process can free the other's cache."""

from collections.abc import Sequence

from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.machine import ram
from shardstudio.planning import Plan
from shardstudio.protocol import Share


def held_bytes(deployments: Sequence[Deployment], card: int) -> int:
    """What they may take of a card, with the reserve for each one's own context."""
    return sum(
        loaded.needed_bytes[card] + loaded.host.reserve_bytes(loaded.hardware)
        for loaded in deployments
        if card in loaded.cards
    )


def fit_together(plan: Plan, others: Sequence[Deployment], *, is_loaded: bool) -> bool:
    counts_host = not is_loaded and plan.host.available_bytes is not None
    if counts_host and plan.host.private_bytes > ram.available_bytes():
        return False
    return all(
        gpu.needed_bytes + held_bytes(others, gpu.index) <= gpu.budget_bytes
        for gpu in plan.gpus
        if gpu.peak_bytes
    )


def share_of(loaded: Deployment, others: Sequence[Deployment]) -> Share:
    """Each gets what it needs, and an equal part of what is left."""
    limits = {}
    for card, needed in loaded.needed_bytes.items():
        spare = max(0, loaded.budget_bytes[card] - needed - held_bytes(others, card))
        limits[card] = needed + spare // (1 + sum(card in other.cards for other in others))
    return Share(limits, alone=not any(loaded.cards & other.cards for other in others))
