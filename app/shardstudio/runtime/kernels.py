"""What a GPU makes of one aten operation. The tracer and the virtual GPUs count by these rules."""

from collections.abc import Iterable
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


def fused_result(operation: Any, args: Any) -> torch.Tensor:
    """Of one of FUSED, without values."""
    width = args[2 if operation is ATTENTION else 0].shape[-1]
    return args[0].new_empty(*args[0].shape[:-1], width)


def has_flops(operation: Any) -> bool:
    return operation in (ATTENTION, LINEAR) or operation.overloadpacket in flop_registry


def flops_of(operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if operation is ATTENTION:
        return 4 * args[0].numel() * args[1].shape[-2]
    # torch's counter gives the same for these, but takes longer than a small product does.
    if operation is LINEAR:
        return 2 * result.numel() * args[0].shape[-1]
    if operation is aten.convolution.default and not args[6]:  # not transposed
        return 2 * result.numel() * args[1].shape[1:].numel()
    count = flop_registry.get(operation.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0


def is_bound_by_memory(flops: int, result: Any) -> bool:
    """A product with a single row reads each weight for one multiplication."""
    return not flops or (result.dim() == 2 and len(result) == 1)


def touched_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A broadcast tensor is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
