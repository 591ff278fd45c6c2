"""The working memory and traffic of every run of units that a card could be given."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardstudio.planning.cost.graph import Buffer, Step

MARGIN = 1.01  # on working memory, for a pipeline's small tensors and the allocator's rounding


@dataclass(frozen=True)
class Segments:
    """Entry [i, j] is for a card that runs units i to j - 1 of a step."""

    denoising_bytes: np.ndarray
    resting_bytes: np.ndarray  # still held while the VAE decodes
    incoming_bytes: np.ndarray  # per step


def segments_of(step: Step, *, whole_only: bool) -> Segments:
    """``whole_only`` leaves out every segment but the whole step."""
    unit_count, buffers = len(step.units), step.buffers
    shortest = unit_count if whole_only else 1
    starts, ends = np.triu_indices(unit_count + 1, shortest)

    def includes(units: Sequence[Sequence[int]]) -> np.ndarray:
        """[segment, buffer]: whether the segment has any of the units given for the buffer."""
        marks = np.zeros((unit_count + 1, len(buffers)), dtype=np.int16)
        rows = [unit + 1 for own in units for unit in own]
        marks[rows, np.repeat(range(len(units)), [len(own) for own in units])] = 1
        marks_before = marks.cumsum(axis=0, dtype=np.int16)
        return marks_before[ends] > marks_before[starts]

    def table(by_segment: np.ndarray) -> np.ndarray:
        full = np.zeros((unit_count + 1, unit_count + 1), dtype=np.int64)
        full[starts, ends] = by_segment
        return full

    uses = includes([buffer.units for buffer in buffers])
    makes = includes([() if buffer.maker is None else (buffer.maker,) for buffer in buffers])
    holds = (uses & ~makes).astype(np.float64)  # a maker's card needs no copy

    # Memory grows only when a buffer's life begins. The last time is that of decoding.
    times = sorted({*range(unit_count + 1), *(buffer.first for buffer in buffers)})
    held_bytes = MARGIN * (holds @ _alive_bytes(buffers, np.array(times)))  # [segment, time]
    crossing_bytes = np.array([buffer.crossing_bytes for buffer in buffers])
    return Segments(
        denoising_bytes=table(held_bytes[:, :-1].max(axis=1)),
        resting_bytes=table(held_bytes[:, -1]),
        incoming_bytes=table(holds @ crossing_bytes),
    )


def _alive_bytes(buffers: Sequence[Buffer], times: np.ndarray) -> np.ndarray:
    """[buffer, time]"""
    columns = np.array([(buffer.size_bytes, buffer.first, buffer.last) for buffer in buffers])
    size_bytes, first, last = np.hsplit(columns, 3)
    return size_bytes * ((first <= times) & (times <= last))
