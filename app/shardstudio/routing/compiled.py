"""Compiled models, which run without the bridge.

The bridge runs an operation again after it has failed, which a compiled graph cannot do.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from .errors import RoutingError


def is_compiled(model: nn.Module) -> bool:
    """Whether any part is: wrapped, compiled in place, or with a compiled method."""
    for module in model.modules():
        attributes = vars(module)
        if "_orig_mod" in module._modules or attributes.get("_compiled_call_impl"):
            return True
        if any(_is_compiled(attributes.get(name)) for name in ("forward", "encode", "decode")):
            return True
    return False


def _is_compiled(method: Any) -> bool:
    is_wrapped = hasattr(method, "_torchdynamo_orig_callable")
    return is_wrapped and not getattr(method, "_torchdynamo_disable", False)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Explains the error that the bridge would have prevented."""
    try:
        yield
    except RuntimeError as error:
        if "on the same device" not in str(error):
            raise
        raise RoutingError(
            f"An operation met two devices between modules. route() repairs that only where "
            f"nothing is compiled, and {name} is. Leave it uncompiled, or drop the cache or "
            "patch that joins those tensors."
        ) from error
