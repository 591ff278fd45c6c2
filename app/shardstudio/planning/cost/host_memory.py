"""The host memory that a plan's processes will take."""

from collections import Counter
from collections.abc import Sequence

from shardstudio.planning.cost.footprint import Footprint
from shardstudio.planning.cost.weights import STAGING_BUFFERS, STAGING_BYTES
from shardstudio.planning.hardware.cards import Host
from shardstudio.planning.plan import Arrangement, GpuForecast, HostForecast
from shardstudio.planning.precision import SIZES
from shardstudio.units import GIB, MIB

HOST_COPY_BYTES_PER_SECOND = 12e9  # an estimate, from the file cache into pinned memory
KEPT_TABLES = 2  # of the modulation layers' outputs, each for one prompt and its steps

# Estimates. A worker has torch, diffusers and the prompt cache, and on GPUs CUDA's libraries too.
_WORKER_BYTES = 512 * MIB
_CUDA_LIBRARY_BYTES = 3 * GIB // 4
_CONTEXT_BYTES = 224 * MIB
_PIXEL_BYTES = 64  # a pipeline prepares its inputs in float32, in several copies


def forecast(
    footprint: Footprint,
    ranks: Sequence[Arrangement],
    host: Host,
    gpus: Sequence[GpuForecast],
    in_flight: int,
) -> HostForecast:
    work = footprint.work
    each = _WORKER_BYTES + in_flight * _PIXEL_BYTES * work.width * work.height
    each += 4 * sum(size.total for size in work.loras.values())  # those of streamed blocks stay
    each += sum(p.quantised.private_bytes for p in footprint.stack.parts if p.quantised)
    if footprint.mode.modulation_once:
        outputs = sum(piece.count.modulation_outputs for piece in footprint.pieces)
        table_bytes = work.steps * outputs * SIZES[footprint.dtypes[footprint.stack.denoiser]]
        each += (KEPT_TABLES + in_flight) * table_bytes
    private, pinned = len(ranks) * each, 0
    if host.backend == "cuda":
        private += len(ranks) * _CUDA_LIBRARY_BYTES
        cards = sum(1 for gpu in gpus if gpu.peak_bytes)
        pinned = cards * STAGING_BUFFERS * STAGING_BYTES
        private += cards * _CONTEXT_BYTES + pinned
    else:
        private += sum(gpu.peak_bytes for gpu in gpus)
    cached, each_step = sum(map(footprint.weights.modulation_file_bytes, footprint.pieces)), 0
    streams = Counter(name for rank in ranks for name in rank.streamed)
    for piece in (piece for piece in footprint.pieces if piece.name in streams):
        if footprint.weights.is_narrowed_on_host(piece):
            private += streams[piece.name] * footprint.weights.stored_bytes(piece)
        else:
            cached += footprint.weights.file_bytes(piece)  # once, as the processes share the file
            each_step += footprint.weights.file_bytes(piece) * piece.is_block
    return HostForecast(private, cached, host.memory_bytes, each_step, pinned)
