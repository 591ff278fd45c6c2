"""What an exception in a worker means for the engine."""

import logging
import re
from collections.abc import Sequence

from shardstudio.errors import BadInput, CollectivesFailed, StudioError
from shardstudio.protocol import Failure

_log = logging.getLogger(__name__)
# Only torch's allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN and NCCL take memory
# themselves, and their failures are plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|Failed to CUDA calloc"
)


def failure_of(error: Exception, cards: Sequence[int]) -> Failure:
    """``cards`` are those that this process uses."""
    expected = isinstance(error, StudioError) and error.__cause__ is None
    _log.error("A task failed: %s", error, exc_info=None if expected else error)
    if cause := _out_of_memory(error):
        named = re.search(r"GPU (\d+)", str(cause))
        return Failure(str(cause), "memory", (int(named[1]),) if named else tuple(cards))
    if isinstance(error, CollectivesFailed):
        return Failure(str(error), "collectives")
    if isinstance(error, StudioError):
        return Failure(str(error), "input" if isinstance(error, BadInput) else "error")
    return Failure(
        f"The worker failed with {type(error).__name__}: {error} (The traceback is in the log "
        "that `doctor` names.)"
    )


def _out_of_memory(error: BaseException | None) -> RuntimeError | None:
    """Also where it has been explained as something else, such as a LoRA that does not load."""
    while error is not None:
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return error
        error = error.__cause__
    return None
