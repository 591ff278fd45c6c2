"""Models, GPUs and a request's size in; a Plan out. Pure arithmetic."""

from shardstudio.planning.cost.graph import Workload
from shardstudio.planning.hardware.cards import Card, Host, Link, assumed
from shardstudio.planning.hardware.known_cards import LINKS, PRESETS, named_host
from shardstudio.planning.plan import Arrangement, MemorySaving, Plan
from shardstudio.planning.search.planner import Planner

__all__ = [
    "LINKS",
    "PRESETS",
    "Arrangement",
    "Card",
    "Host",
    "Link",
    "MemorySaving",
    "Plan",
    "Planner",
    "Workload",
    "assumed",
    "named_host",
]
