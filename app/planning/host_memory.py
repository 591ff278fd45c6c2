"""The host memory that a plan's processes will take."""

from collections import Counter
from collections.abc import Sequence

from app.planning.cards import Host
from app.planning.footprint import Footprint
from app.planning.plan import Arrangement, GpuForecast, HostForecast
from app.units import GIB, MIB

STAGING_BUFFERS, STAGING_BYTES = 2, 16 * MIB  # pinned, for each card

# Estimates. A worker has torch, diffusers and the prompt cache, and on GPUs CUDA's libraries too.
_WORKER_BYTES = 512 * MIB
_CUDA_LIBRARY_BYTES = 3 * GIB // 4
_CONTEXT_BYTES = 224 * MIB
_PIXEL_BYTES = 64  # a pipeline prepares its inputs in float32, in several copies
_LORA_COPIES = 2  # as read, and as converted


def forecast(
    footprint: Footprint,
    ranks: Sequence[Arrangement],
    host: Host,
    gpus: Sequence[GpuForecast],
    in_flight: int,
) -> HostForecast:
    work = footprint.work
    each = _WORKER_BYTES + in_flight * _PIXEL_BYTES * work.width * work.height
    each += _LORA_COPIES * 4 * sum(size.total for size in work.loras.values())
    private = len(ranks) * each
    if host.backend == "cuda":
        private += len(ranks) * _CUDA_LIBRARY_BYTES
        cards = sum(1 for gpu in gpus if gpu.peak_bytes)
        private += cards * (_CONTEXT_BYTES + STAGING_BUFFERS * STAGING_BYTES)
    else:
        private += sum(gpu.peak_bytes for gpu in gpus)
    cached = 0
    streams = Counter(name for rank in ranks for name in rank.streamed)
    for piece in (piece for piece in footprint.pieces if piece.name in streams):
        if footprint.is_converted(piece):
            private += streams[piece.name] * footprint.stored_bytes(piece)
        else:
            cached += footprint.file_bytes(piece)  # once, as the processes share the file
    return HostForecast(private, cached, host.memory_bytes)
