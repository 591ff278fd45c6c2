"""Gives an object a subclass of the same name, as Python finds ``__call__`` and properties on
the class alone. Unlike a wrapper stored on the object, it makes no reference cycle.
"""

import functools
from collections.abc import Callable
from typing import Any

Members = Callable[[Any], dict[str, Any]]  # of the subclass, given its base
_IS_OURS = "_is_routing_subclass"


def extend(instance: Any, members: Members) -> None:
    if not hasattr(type(instance), _IS_OURS):
        base: Any = type(instance)
        object.__setattr__(instance, "__class__", _subclass(base, members))


def restore(instance: Any) -> None:
    """If someone has subclassed ours in turn, it stays. Its members then only pass calls on."""
    if _IS_OURS in vars(type(instance)):
        object.__setattr__(instance, "__class__", type(instance).__base__)


@functools.cache
def _subclass(base: Any, members: Members) -> Any:
    def reduce(instance: Any, protocol: int) -> Any:
        _, _, *contents = base.__reduce_ex__(instance, protocol)
        return _blank, (base, members), *contents  # pickle would find the base by this name

    shared = {"__module__": base.__module__, "__doc__": base.__doc__, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), members(base) | shared | {_IS_OURS: True})


def _blank(base: Any, members: Members) -> Any:
    return object.__new__(_subclass(base, members))
