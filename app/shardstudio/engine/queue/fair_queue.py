"""Who is next. Visitors take turns, a picture each; a loaded model may cut in, but not for ever."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

PATIENCE = 8  # pictures that may go ahead of a job in order to put off a model swap


class Waiting(Protocol):
    visitor: str
    rank: int  # among its visitor's jobs; below 0 if it was moved to the front

    @property
    def models(self) -> object: ...

    @property
    def pending(self) -> Sequence[int]: ...


Item = TypeVar("Item", bound=Waiting)


@dataclass
class FairQueue(Generic[Item]):
    can_start: Callable[[Item], bool] = lambda job: True
    is_new: Callable[[str], bool] = lambda visitor: False  # such visitors share every other turn
    jobs: list[Item] = field(default_factory=list)  # by rank, until they end
    _visitors: list[str] = field(default_factory=list)  # whose turn is soonest, first
    _passed_over: int = 0
    _served_a_new_one: bool = False

    def add(self, job: Item) -> None:
        bisect.insort(self.jobs, job, key=lambda other: other.rank)
        if job.visitor not in self._visitors:
            self._visitors.append(job.visitor)

    def remove(self, job: Item) -> None:
        self.jobs.remove(job)
        if not any(other.visitor == job.visitor for other in self.jobs):
            self._visitors.remove(job.visitor)

    def next_rank(self) -> int:
        return max(0, self.jobs[-1].rank + 1) if self.jobs else 0

    def to_front(self, job: Item) -> None:
        """Of its visitor's own jobs. Nobody else's turn changes."""
        job.rank = min(0, self.jobs[0].rank) - 1
        self.jobs.remove(job)
        self.jobs.insert(0, job)

    def peek(self, loaded: Sequence[object]) -> Item | None:
        waiting = self._in_turn()
        if waiting and self._passed_over < PATIENCE:
            return next((job for job in waiting if job.models in loaded), waiting[0])
        return next(iter(waiting), None)

    def served(self, job: Item) -> None:
        """Call it before taking one of the job's pictures."""
        self._passed_over = 0 if job is self._in_turn()[0] else self._passed_over + 1
        self._served_a_new_one = self.is_new(job.visitor)
        self._visitors.remove(job.visitor)
        self._visitors.append(job.visitor)

    def give_turn_back(self, job: Item) -> None:
        """For a picture that is to be tried again. It need not wait for a whole round."""
        self._visitors.remove(job.visitor)
        self._visitors.insert(0, job.visitor)

    def ahead(self, job: Item, picture: int = 0) -> Iterator[tuple[Item, int]]:
        """Each job with how many of its pictures start before one of this job's waiting ones.

        It counts plain turns, and so leaves out who may cut in.
        """
        own = (other for other in self.jobs[: self.jobs.index(job)] if other.visitor == job.visitor)
        rounds = picture + sum(len(other.pending) for other in own)
        sooner = self._visitors[: self._visitors.index(job.visitor)]
        left = dict.fromkeys(self._visitors, rounds) | dict.fromkeys(sooner, rounds + 1)
        for other in self.jobs:
            if count := min(len(other.pending), left[other.visitor]):
                left[other.visitor] -= count
                yield other, count

    def _in_turn(self) -> list[Item]:
        turns = {
            visitor: (self._served_a_new_one and self.is_new(visitor), turn)
            for turn, visitor in enumerate(self._visitors)
        }
        waiting, decided = [], set()
        for job in self.jobs:
            if job.pending and job.visitor not in decided and self.can_start(job):
                waiting.append(job)
                if job.rank < 0:  # its visitor's other jobs may not cut in
                    decided.add(job.visitor)
        return sorted(waiting, key=lambda job: turns[job.visitor])
