"""Models, GPUs and a request's size in; a Plan out. Pure arithmetic."""

from app.planning.cards import PRESETS, Card, Host, Link, assumed
from app.planning.graph import Workload
from app.planning.plan import Arrangement, MemorySaving, Plan
from app.planning.planner import Planner

__all__ = [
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
]
