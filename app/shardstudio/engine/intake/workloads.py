"""One workload that stands for several, so that one load serves them all."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardstudio.checkpoints.loras.sizes import largest_of
from shardstudio.planning import Workload

_MOST_OF = ("controls", "guided", "previews", "encodes", "passes", "prompt_parts")


def covering(works: Sequence[Workload]) -> Workload:
    """It needs as much memory as any of them. Its steps are those of the first."""
    first = works[0]
    largest = max(works, key=lambda work: work.width * work.height)
    references = (work.references for work in works)
    has_same_loras = all(work.loras == first.loras for work in works)
    return replace(
        first,
        width=largest.width,
        height=largest.height,
        references=max(references, key=lambda sizes: sum(map(math.prod, sizes))),
        loras=first.loras if has_same_loras else largest_of(work.loras for work in works),
        **{name: max(getattr(work, name) for work in works) for name in _MOST_OF},
    )


def effort(work: Workload) -> int:
    """A picture's time is about in proportion to it."""
    return work.steps * work.width * work.height
