"""What one job makes: a request over many input files and many values of its settings.

Pictures are numbered by source, then by the second sweep, the first sweep, the prompt and the seed.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardstudio.errors import BadInput
from shardstudio.requests.batches.slots import pictures_of, with_slots
from shardstudio.requests.batches.sweeps import LORA_WEIGHT, MOST_SWEEPS, Sweep, sweepable
from shardstudio.requests.output import Output
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import Request


class Position(NamedTuple):
    variant: int
    prompt: int
    offset: int  # from the request's seed


class Grid(NamedTuple):
    columns: list[str]
    rows: list[str]
    cells: dict[tuple[int, int], int]  # each picture's number, by row and column


@dataclass(frozen=True)
class Batch:
    """A variant is the request with one source's pictures and one value of each sweep."""

    request: Request
    sources: tuple[Mapping[str, Path], ...] = ()  # each by slot; its first file names the results
    sweeps: tuple[Sweep, ...] = ()
    notices: tuple[str, ...] = ()
    rendering: Rendering = field(default_factory=Rendering)
    output: Output = field(default_factory=Output)  # outside History, which keeps PNGs

    def __post_init__(self) -> None:
        names = [sweep.name for sweep in self.sweeps]
        if len(names) > MOST_SWEEPS or len(set(names)) < len(names):
            raise BadInput("A sweep takes one setting, or two different ones.")
        for sweep in self.sweeps:
            is_of_a_control = self._path(sweep).startswith("controls.")
            if is_of_a_control and not getattr(self.request, "controls", ()):
                raise BadInput(f"The sweep of {sweep.title} needs a control. Add its picture.")

    @property
    def combinations(self) -> int:
        return math.prod(len(sweep.values) for sweep in self.sweeps)

    @property
    def variants(self) -> int:
        return max(1, len(self.sources)) * self.combinations

    @property
    def pictures(self) -> int:
        return self.variants * self.request.pictures

    @property
    def grids(self) -> int:
        """One for each source. They are numbered after the pictures."""
        return max(1, len(self.sources)) if self.sweeps else 0

    def position(self, picture: int) -> Position:
        variant, within = divmod(picture, self.request.pictures)
        return Position(variant, *divmod(within, self.request.count))

    def swept(self, variant: int) -> dict[str, Any]:
        values = {}
        for sweep in self.sweeps:
            variant, index = divmod(variant, len(sweep.values))
            values[sweep.name] = sweep.values[index]
        return values

    def variant(self, variant: int) -> Request:
        """A swept LoRA weight is left to the caller, as the LoRA may be a prompt's tag."""
        changes: dict[str, Any] = dict(self._source(variant // self.combinations))
        for sweep, value in zip(self.sweeps, self.swept(variant).values(), strict=True):
            if sweep.name != LORA_WEIGHT:
                changes[self._path(sweep)] = value
        return with_slots(self.request, changes) if changes else self.request

    def seed(self, picture: int) -> int:
        variant, _, offset = self.position(picture)
        return self.swept(variant).get("seed", self.request.seed or 0) + offset

    def source_of(self, picture: int) -> Path | None:
        """The file that a picture or a grid is named after."""
        number = picture - self.pictures
        if number < 0:
            number = self.position(picture).variant // self.combinations
        return next(iter(self._source(number).values()), None)

    def labels(self, picture: int) -> list[str]:
        """What sets its variant apart."""
        swept, source = self.swept(self.position(picture).variant), self.source_of(picture)
        named = [repr(source.name)] if source else []
        return named + [sweep.label(swept[sweep.name]) for sweep in self.sweeps]

    def files(self) -> Iterator[tuple[str, Any]]:
        """Every input picture, with its slot."""
        yield from pictures_of(self.request).items()
        for source in self.sources:
            yield from source.items()

    def grid(self, source: int) -> Grid:
        """The first sweep runs across. The second, the prompts and the seeds run down."""
        across, request = self.sweeps[0], self.request
        columns = [across.label(value) for value in across.values]
        downs = [[sweep.label(value) for value in sweep.values] for sweep in self.sweeps[1:]]
        downs.append([f"prompt {n + 1}" for n in range(len(request.prompts))])
        if any(sweep.name == "seed" for sweep in self.sweeps):
            downs.append([f"seed + {offset}" for offset in range(request.count)])
        else:
            downs.append([f"seed {(request.seed or 0) + n}" for n in range(request.count)])
        # A lone prompt or seed needs no label.
        downs[-2:] = [labels if len(labels) > 1 else [""] for labels in downs[-2:]]
        rows = ["\n".join(filter(None, parts)) for parts in itertools.product(*downs)]
        cells = {}
        for row, column in itertools.product(range(len(rows)), range(len(columns))):
            second, within = divmod(row, request.pictures)
            variant = source * self.combinations + second * len(columns) + column
            cells[row, column] = variant * request.pictures + within
        return Grid(columns, rows, cells)

    def _source(self, number: int) -> Mapping[str, Path]:
        return self.sources[number] if self.sources else {}

    def _path(self, sweep: Sweep) -> str:
        return sweepable(type(self.request))[sweep.name].path
