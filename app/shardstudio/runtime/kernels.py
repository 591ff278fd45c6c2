"""What a GPU makes of one aten operation. The tracer and the virtual GPUs count by these rules."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
LINEAR = aten.linear.default
# One kernel each on a GPU. Taken apart, they would seem to need a score matrix and wide copies.
FUSED = (ATTENTION, aten.rms_norm.default)
_ALLOCATING = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten._unsafe_view}


def has_kernel(operation: Any) -> bool:
    return not (operation.is_view or operation.overloadpacket in _ALLOCATING)


def flop_formula(operation: Any) -> Callable[..., int] | None:
    """It takes the operation's arguments, and its result as ``out_val``."""
    if operation is ATTENTION:
        return lambda query, key, *_, **__: 4 * query.numel() * key.shape[-2]
    # torch's counter gives the same for these, but takes longer than a small product does.
    if operation is LINEAR:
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
