"""Who is next. Visitors take turns, a picture each; a loaded model may cut in, but not for ever."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

PATIENCE = 8  # pictures that may go ahead of a job in order to put off a model swap


class Waiting(Protocol):
    visitor: str

    @property
    def models(self) -> object: ...

    @property
    def pending(self) -> Sequence[int]: ...


Item = TypeVar("Item", bound=Waiting)


@dataclass
class FairQueue(Generic[Item]):
    jobs: list[Item] = field(default_factory=list)  # until they end
    _visitors: list[str] = field(default_factory=list)  # whose turn is soonest, first
    _passed_over: int = 0

    def add(self, job: Item) -> None:
        self.jobs.append(job)
        if job.visitor not in self._visitors:
            self._visitors.append(job.visitor)

    def remove(self, job: Item) -> None:
        self.jobs.remove(job)
        if not any(other.visitor == job.visitor for other in self.jobs):
            self._visitors.remove(job.visitor)

    def peek(
        self, loaded: Sequence[object], left: Callable[[Item], int] | None = None
    ) -> Item | None:
        waiting = self._in_turn(left)
        if waiting and self._passed_over < PATIENCE:
            return next((job for job in waiting if job.models in loaded), waiting[0])
        return next(iter(waiting), None)

    def served(self, job: Item, left: Callable[[Item], int] | None = None) -> None:
        """Call it before taking one of the job's pictures."""
        self._passed_over = 0 if job is self._in_turn(left)[0] else self._passed_over + 1
        self._visitors.remove(job.visitor)
        self._visitors.append(job.visitor)

    def upcoming(self, loaded: Sequence[object]) -> list[Item]:
        """The job of each waiting picture, in the order that they start if nobody else comes."""
        trial = replace(self, _visitors=list(self._visitors))
        counts, order = {id(job): len(job.pending) for job in self.jobs}, []

        def left(job: Item) -> int:
            return counts[id(job)]

        while (job := trial.peek(loaded, left)) is not None:
            trial.served(job, left)
            counts[id(job)] -= 1
            loaded = loaded if job.models in loaded else [job.models]
            order.append(job)
        return order

    def _in_turn(self, left: Callable[[Item], int] | None) -> list[Item]:
        turns = {visitor: turn for turn, visitor in enumerate(self._visitors)}
        waiting = (job for job in self.jobs if (left(job) if left else job.pending))
        return sorted(waiting, key=lambda job: turns[job.visitor])
