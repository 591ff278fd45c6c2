"""``pipe = route(pipe)`` makes a diffusers pipeline run however its weights are placed.

This package needs only torch, and imports itself relatively, so it works when copied alone.
"""

from .bridge import bridge_devices
from .errors import RoutingError, RoutingWarning
from .layout import runs_on
from .links import CorruptLinkWarning, link_is_sound
from .pipeline import route, unroute
from .table import Placement, placement

__all__ = [
    "CorruptLinkWarning",
    "Placement",
    "RoutingError",
    "RoutingWarning",
    "bridge_devices",
    "link_is_sound",
    "placement",
    "route",
    "runs_on",
    "unroute",
]
