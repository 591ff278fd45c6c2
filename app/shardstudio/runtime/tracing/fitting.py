"""Turns what was counted at a few sizes into amounts that hold at every size.

A network runs the same operations at each size, so the fit is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from shardstudio.planning.cost.profile import Amount, Moments

ROWS, COLUMNS = 32, (32, 64, 96)  # of tokens. Padding stays linear if only one side grows.
_STEP = ROWS * COLUMNS[0]

_TOKENS, _RANKS = (
    grid.ravel()
    for grid in np.meshgrid(np.round(2 ** np.arange(0, 20.1, 0.25)), [1, 2, 3, 4, 6, 8])
)
_POWERS = np.stack([_TOKENS**0, _TOKENS, _TOKENS**2])
_TERMS = np.concatenate([_POWERS, _POWERS / _RANKS])  # of an Amount, at all likely sizes

Run = TypeVar("Run")


@dataclass(frozen=True)
class Fit(Generic[Run]):
    whole: Sequence[Run]  # one for each of COLUMNS
    divided: Sequence[Run]  # the same, as one of so many ranks
    ranks: int

    def amounts(self, read: Callable[[Run], Sequence[int]]) -> list[Amount]:
        return [Amount(*row) for row in self._coefficients(read).tolist()]

    def moments(self, read: Callable[[Run], Sequence[int] | np.ndarray]) -> Moments:
        """Only those that are the largest at some size."""
        rows = np.unique(self._coefficients(read), axis=0)
        if not len(rows):
            return ()
        winners = np.unique(np.round(rows @ _TERMS, 3).argmax(axis=0))
        return tuple(Amount(*row) for row in rows[winners].tolist())

    def _coefficients(self, read: Callable[[Run], Sequence[int] | np.ndarray]) -> np.ndarray:
        counted = [read(run) for run in (*self.whole, *self.divided)]
        if len(set(map(len, counted))) > 1:
            raise ValueError("it runs other operations at other sizes")
        whole, divided = np.split(np.array(counted, dtype=np.float64), 2)
        shared = (whole - divided) * self.ranks / max(1, self.ranks - 1)
        coefficients = np.stack([*_quadratic(whole - shared), *_quadratic(shared)], axis=1)
        return coefficients + 0.0  # which turns -0.0 into 0.0


def _quadratic(values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Through the values at one, two and three steps. By differences, which round nothing."""
    one, two, three = values
    square = (three - 2 * two + one) / 2
    linear = two - one - 3 * square
    return one - linear - square, linear / _STEP, square / _STEP**2
