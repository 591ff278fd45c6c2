"""Runs single operations on the meta device, as a GPU would and without the wait."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardstudio.runtime.kernels import ATTENTION, FUSED, aten, flop_formula

# By operation and the layouts of its arguments: its result's layout, and its FLOPs.
# A call that changes only the values of its first argument has no layout.
_seen: dict[Any, tuple[Any, int]] = {}


@contextlib.contextmanager
def fused(handle: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Hands over whole the operations that a GPU fuses, which torch would take apart here."""
    library = torch.library.Library("aten", "IMPL")
    for operation in FUSED:
        library.impl(operation, functools.partial(handle, operation), "AutogradMeta")
    try:
        yield
    finally:
        library._destroy()


def run(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """The result and the FLOPs of an operation that is not a view."""
    if operation is aten._local_scalar_dense.default:
        # So a check such as "is nothing masked?" fails, and the longer path is the one traced.
        return torch.zeros((), dtype=args[0].dtype).item(), 0
    # Meta kernels are slow Python, and a model repeats the same few shapes in every block.
    deciding = args
    if torch.Tag.pointwise in operation.tags:  # blending tiles has a new factor for each row
        deciding = [0.0 if type(arg) is float else arg for arg in args]
    key = operation, _layouts(deciding), _layouts(tuple(kwargs.items()))
    if key in _seen:
        layout, flops = _seen[key]
        return args[0] if layout is None else _empty(layout), flops
    if operation in FUSED:
        width = args[2 if operation is ATTENTION else 0].shape[-1]
        result = args[0].new_empty(*args[0].shape[:-1], width)
    else:
        result = operation(*args, **kwargs)
    if operation._schema.is_mutable:
        if result is args[0] and result.is_meta and torch.Tag.inplace_view not in operation.tags:
            _seen[key] = None, 0
        return result, 0
    formula = flop_formula(operation)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    parts = result if isinstance(result, tuple) else (result,)
    if all(isinstance(part, torch.Tensor) and part.is_meta for part in parts):
        _seen[key] = _layouts(result), flops
    return result, flops


def _layouts(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_layouts(item) for item in value])
    return type(value), value  # since 1 and 1.0 are equal, but promote differently


def _empty(layout: Any) -> Any:
    if not isinstance(layout[0], torch.Size):
        return tuple(map(_empty, layout))
    shape, stride, dtype = layout
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
