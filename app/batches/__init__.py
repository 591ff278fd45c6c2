"""A request over many input files and many values of its settings."""

from app.batches.batch import Batch
from app.batches.sweeps import Sweep

__all__ = ["Batch", "Sweep"]
