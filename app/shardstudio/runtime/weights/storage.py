"""Narrows weights to the form in which they are kept, and widens them for a call."""

import torch

from shardstudio.planning.storage import Storage


def kept_dtype(storage: Storage, weight: torch.Tensor, computing: torch.dtype) -> torch.dtype:
    """Vectors are small and sensitive, so they stay wide."""
    return getattr(torch, storage.dtype) if storage.dtype and weight.dim() > 1 else computing


def widened_dtype(storage: Storage, weight: torch.Tensor, computing: torch.dtype) -> torch.dtype:
    is_narrow = storage.dtype and weight.dtype == getattr(torch, storage.dtype)
    return computing if is_narrow else weight.dtype
