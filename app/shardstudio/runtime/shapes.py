"""Runs single operations on the meta device, as a GPU would and without the wait."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardstudio.runtime.kernels import FUSED, aten, flops_of, fused_result

# By operation and the layouts of its arguments: its result's layout, and its FLOPs.
_seen: dict[Any, tuple[Any, int]] = {}
_checked: set[Any] = set()  # the same keys, of calls that change only values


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
    if operation in FUSED:
        return fused_result(operation, args), flops_of(operation, args, kwargs, None)
    # Meta kernels are slow Python, and a model repeats the same few shapes in every block.
    deciding = args
    if torch.Tag.pointwise in operation.tags:  # blending tiles has a new factor for each row
        deciding = [0.0 if type(arg) is float else arg for arg in args]
    key = operation, _layouts(deciding), _layouts(tuple(kwargs.items()))
    if operation._schema.is_mutable:
        return _in_place(operation, args, kwargs, key), 0
    if key in _seen:
        layout, flops = _seen[key]
        return _empty(layout), flops
    result = operation(*args, **kwargs)
    flops = flops_of(operation, args, kwargs, result)
    if all(isinstance(part, torch.Tensor) and part.is_meta for part in _parts(result)):
        _seen[key] = _layouts(result), flops
    return result, flops


def _in_place(operation: Any, args: Any, kwargs: dict[str, Any], key: Any) -> Any:
    if key in _checked:
        return args[0]
    result = operation(*args, **kwargs)
    if result is args[0] and result.is_meta and torch.Tag.inplace_view not in operation.tags:
        _checked.add(key)
    return result


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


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
