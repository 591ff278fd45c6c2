"""What a GPU makes of one operation. The tracer and the virtual GPUs count by these rules."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from shardstudio.runtime.kernels import INT8_LINEAR

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
LINEAR = aten.linear.default
# One kernel each on a GPU. Taken apart, they would seem to need a score matrix and wide copies.
FUSED = (ATTENTION, aten.rms_norm.default)
# Their indices may be on the CPU, and a mask's values decide the shape.
INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default
_ALLOCATING = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten._unsafe_view}
# By operation and the layouts of its arguments: its result's layout, and its FLOPs.
# A call that changes only the values of its first argument has no layout.
_seen: dict[Any, tuple[Any, int]] = {}


def has_kernel(operation: Any) -> bool:
    return not (operation.is_view or operation.overloadpacket in _ALLOCATING)


def flop_formula(operation: Any) -> Callable[..., int] | None:
    """It takes the operation's arguments, and its result as ``out_val``."""
    if operation is ATTENTION:
        return lambda query, key, *_, **__: 4 * query.numel() * key.shape[-2]
    # torch's counter gives the same for these, but takes longer than a small product does.
    if operation is LINEAR or operation is INT8_LINEAR:
        return lambda inputs, *_, out_val: 2 * out_val.numel() * inputs.shape[-1]
    if operation is aten.convolution.default:
        return _convolution_flops
    return flop_registry.get(operation.overloadpacket)


def _convolution_flops(*args: Any, out_val: torch.Tensor) -> int:
    inputs, weight, is_transposed = args[0], args[1], args[6]
    return 2 * (inputs if is_transposed else out_val).numel() * weight.shape[1:].numel()


def is_bound_by_memory(flops: int, result: Any) -> bool:
    """A product with a single row reads each weight for one multiplication."""
    return not flops or (result.dim() == 2 and len(result) == 1)


def touched_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A broadcast tensor is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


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


def run_on_shapes(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """The result on the meta device, and the FLOPs, of an operation that is not a view."""
    if operation is aten._local_scalar_dense.default:
        # So a check such as "is nothing masked?" fails, and the longer path is the one traced.
        return torch.zeros((), dtype=args[0].dtype).item(), 0
    if operation in INDEXING:
        return operation(*args, **kwargs), 0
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
