"""The working memory and traffic of every run of units that a card could be given."""

from dataclasses import dataclass

import numpy as np

from app.planning.graph import BETWEEN, Step

MARGIN = 1.03  # on working memory, for the small tensors that the formulas leave out


@dataclass(frozen=True)
class Segments:
    """Entry [i, j] is for a card that runs units i to j - 1 of a step."""

    denoising_bytes: np.ndarray
    resting_bytes: np.ndarray  # still held while the VAE decodes
    incoming_bytes: np.ndarray  # per step
    rows: np.ndarray  # of the table below
    unit_bytes: np.ndarray  # [row, unit]: held while that unit runs


def segments_of(step: Step, *, whole_only: bool) -> Segments:
    count, buffers = len(step.units), step.buffers
    uses = np.zeros((count + 1, len(buffers)), dtype=np.int16)
    makes = np.zeros_like(uses)
    for column, buffer in enumerate(buffers):
        uses[[unit + 1 for unit in buffer.units], column] = 1
        if buffer.maker is not None:
            makes[buffer.maker + 1, column] = 1
    uses, makes = uses.cumsum(axis=0, dtype=np.int16), makes.cumsum(axis=0, dtype=np.int16)
    starts, ends = np.triu_indices(count + 1, count if whole_only else 1)
    present = ((uses[ends] > uses[starts]) & (makes[ends] == makes[starts])).astype(np.float64)

    sizes, first, last = np.array([(b.size_bytes, b.first, b.last) for b in buffers]).T
    times = np.array(sorted({*range(count), *(t for t in first if t % 1 == BETWEEN), count}))
    alive = sizes[:, None] * ((first[:, None] <= times) & (times <= last[:, None]))
    held = MARGIN * (present @ alive)

    def table(values: np.ndarray) -> np.ndarray:
        full = np.zeros((count + 1, count + 1), dtype=np.int64)
        full[starts, ends] = values
        return full

    incoming = present @ (sizes * (makes[-1] > 0))
    return Segments(
        denoising_bytes=table(held[:, :-1].max(axis=1)),
        resting_bytes=table(held[:, -1]),
        incoming_bytes=table(incoming),
        rows=table(np.arange(len(starts))),
        unit_bytes=held[:, times % 1 == 0],
    )
