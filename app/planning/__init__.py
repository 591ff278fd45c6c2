"""Models, GPUs and a request's size in; a Plan out. Pure arithmetic."""

from app.planning.cards import Card, Host, Link, assumed
from app.planning.graph import Workload
from app.planning.known_cards import LINKS, PRESETS, named_host
from app.planning.plan import Arrangement, MemorySaving, Plan
from app.planning.planner import Planner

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
