"""Shard Studio: image models, sharded over several GPUs.

``from shardstudio import route`` needs only torch. The web process has none, so routing is
imported when one of its names is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardstudio.routing import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [  # noqa: F405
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


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("shardstudio.routing"), name)
