"""What a real GPU's allocator holds beside a picture's tensors. These are estimates."""

from typing import Any

import numpy as np

from shardstudio.units import MIB

# The gaps in a pool, as shares of its tensors, in a model of the allocator that replays Flux's
# decoder. Most of them lie within the room that a convolution's workspace needs anyway.
_GAPS, _GAPS_BESIDE_WORKSPACE = 1 / 8, 1 / 24
_CUBLAS_BYTES = 64 * MIB  # its workspace for a stream, up to 33 MiB, and the pool's last pages
_PAGES_BYTES = 128 * MIB  # 20 MiB pages that a few live tensors keep from being freed


def workspace_bytes(tensor_bytes: Any, convolution_bytes: float, *, first: bool) -> Any:
    """For a number or an array of them. ``first`` adds what a card needs only once.

    cuDNN's fast engines want a workspace as large as a convolution's input and output.
    """
    beside = convolution_bytes + _GAPS_BESIDE_WORKSPACE * tensor_bytes
    size = np.maximum(_GAPS * tensor_bytes, beside) + _CUBLAS_BYTES + _PAGES_BYTES * first
    return size.astype(np.int64) if isinstance(size, np.ndarray) else int(size)
