"""A request over many input files and many values of its settings."""

from shardstudio.requests.batches.batch import Batch
from shardstudio.requests.batches.sweeps import Sweep

__all__ = ["Batch", "Sweep"]
