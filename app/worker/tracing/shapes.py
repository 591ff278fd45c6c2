"""Runs single operations on the meta device, as a GPU would and without the wait."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default

# By operation and the layouts of its arguments: its result's layout, and its FLOPs.
_seen: dict[Any, tuple[Any, int]] = {}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


@contextlib.contextmanager
def fused_attention(handle: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Hands attention over whole. torch would take it apart, and make the score matrix."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(ATTENTION, handle, "AutogradMeta")
    try:
        yield
    finally:
        library._destroy()


def run(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """The result and the FLOPs of an operation that is not a view."""
    if operation is aten._local_scalar_dense.default:
        # So a check such as "is nothing masked?" fails, and the longer path is the one traced.
        return torch.zeros((), dtype=args[0].dtype).item(), 0
    if operation is ATTENTION:
        query, key, value = args[:3]
        return query.new_empty(*query.shape[:-1], value.shape[-1]), 4 * query.numel() * key.size(-2)
    if operation._schema.is_mutable:
        return operation(*args, **kwargs), 0
    # Meta kernels are slow Python, and a model repeats the same few shapes in every block.
    key = operation, _layouts(args), _layouts(tuple(kwargs.items()))
    if key in _seen:
        layout, flops = _seen[key]
        return _empty(layout), flops
    result = operation(*args, **kwargs)
    count = flop_registry.get(operation.overloadpacket)
    flops = count(*args, **kwargs, out_val=result) if count else 0
    if all(isinstance(part, torch.Tensor) and part.is_meta for part in _parts(result)):
        _seen[key] = _layouts(result), flops
    return result, flops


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
