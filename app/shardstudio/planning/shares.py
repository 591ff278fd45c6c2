"""Deals tokens or rows out to ranks. The planner and the workers must deal alike."""

import itertools
from collections.abc import Sequence


def dealt(count: int, shares: Sequence[float]) -> list[int]:
    """Each rank gets one, and its share of the rest. There must be enough for that."""
    rest, total = count - len(shares), sum(shares)
    ends = [round(rest * so_far / total) for so_far in itertools.accumulate(shares, initial=0)]
    return [1 + end - start for start, end in itertools.pairwise(ends)]


def own_part(counts: Sequence[int], rank: int) -> slice:
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])
