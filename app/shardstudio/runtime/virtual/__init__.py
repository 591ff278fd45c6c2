"""Virtual GPUs: ``vgpu:N`` devices that compute on the CPU and keep CUDA's rules.

They refuse operations across devices, have a capacity and raise ``torch.OutOfMemoryError``. They
have streams, and raise ``StreamRace`` where a wait is missing.
Weightless ones keep only the shapes of large tensors, so they can run full-size models.
"""

from shardstudio.runtime.virtual.backend import install
from shardstudio.runtime.virtual.machine import machine
from shardstudio.runtime.virtual.streams import StreamRace
from shardstudio.runtime.virtual.tensor import Generator, pinned

__all__ = ["Generator", "StreamRace", "install", "machine", "pinned"]
