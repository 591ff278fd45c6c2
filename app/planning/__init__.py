"""Models, GPUs and a request's size in; a Plan out. Pure arithmetic."""

from app.planning.cards import PRESETS, Card, Host, Link, assumed
from app.planning.graph import Workload
from app.planning.plan import Arrangement, Plan, Rung
from app.planning.planner import Planner

__all__ = [
    "PRESETS",
    "Arrangement",
    "Card",
    "Host",
    "Link",
    "Plan",
    "Planner",
    "Rung",
    "Workload",
    "assumed",
]
