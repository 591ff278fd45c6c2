"""A model as the planner sees it: weights, arithmetic, and the tensors alive along the way."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardstudio.checkpoints.loras.sizes import LoraSizes

BETWEEN = 0.5

Size = tuple[int, int]  # width and height
MARGIN = 1.01  # on working memory, for a pipeline's small tensors and the allocator's rounding


@dataclass(frozen=True)
class Count:
    """Parameters, by how they may be stored."""

    total: int = 0
    matrices: int = 0  # weights of two or more dimensions, which fp8 storage shrinks
    divisible: int = 0  # those that the tensor strategy divides between its ranks
    float32: int = 0  # divisible ones that stay in float32 beside float16
    modulation: int = 0  # those of the layers that never see the latents, with their biases
    modulation_outputs: int = 0  # what those layers give in one step
    linear: int = 0  # the weights of linear layers, which int8 shrinks
    linear_rows: int = 0  # each then has a scale
    largest_linear: int = 0


@dataclass(frozen=True)
class Piece:
    """Modules that are placed and stored as one, such as a block."""

    component: str
    paths: tuple[str, ...]  # within the component
    count: Count
    is_block: bool = False  # a denoiser's blocks can be streamed, or stored in fp8
    largest_call: Count | None = None  # of its modules, if they are called one after another

    @functools.cached_property
    def name(self) -> str:
        return f"{self.component}.{self.paths[0]}"


@dataclass(frozen=True)
class Unit:
    """What lies between two places where a model may be cut."""

    pieces: tuple[Piece, ...]
    flops: float = 0.0
    attention_flops: float = 0.0  # among those
    moved_bytes: float = 0.0  # by the kernels that wait for memory
    linear_flops: float = 0.0  # among all, those of the layers that can multiply in int8
    linear_input_bytes: float = 0.0
    largest_input_bytes: float = 0.0  # of one call of such a layer
    calls: int = 1  # in a step; the figures above are for all of them

    @property
    def component(self) -> str:
        return self.pieces[0].component

    @property
    def name(self) -> str:
        return self.pieces[0].name

    def plus(self, other: "Unit") -> "Unit":
        """With the work of another call of the same pieces."""
        return replace(
            self,
            flops=self.flops + other.flops,
            attention_flops=self.attention_flops + other.attention_flops,
            moved_bytes=self.moved_bytes + other.moved_bytes,
        )


@dataclass(frozen=True)
class Buffer:
    """A tensor of one denoising step.

    It takes memory on each card that runs one of ``units``, from time ``first`` to time ``last``.
    Unit i runs at time i, ``i + BETWEEN`` is just after it, and the time after the last unit is
    VAE decoding. With a ``maker`` it is a copy: it crosses once to each of those cards, and the
    maker's own card needs none.
    """

    size_bytes: float
    units: tuple[int, ...]
    first: float = 0
    last: float = 0
    maker: int | None = None
    crossing_bytes: float = 0  # in a step, to each card that gets a copy


@dataclass
class Step:
    """One denoising step. Each card gets a run of its units."""

    units: list[Unit] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    exchanged_bytes: float = 0.0  # that the ranks all-reduce or gather
    exchanges: int = 0
    input_bytes: float = 0.0  # on home while the VAE encodes: the prompt's and the latents
    convolution_bytes: float = 0.0  # the input and output of its largest convolution
    home: int = 0  # the unit whose card holds the latents
    least_working_bytes: float = math.inf  # of a unit that runs
    first_step_weight: float = 1.0  # its work, over that of a later one
    state_bytes: float = 0.0  # what one block hands to the next, for all tokens

    def add(self, unit: Unit, working_bytes: float) -> int:
        index = len(self.units)
        self.units.append(unit)
        self.least_working_bytes = min(self.least_working_bytes, working_bytes or math.inf)
        self.hold(working_bytes, [index], index, index)
        return index

    def hold(
        self,
        size_bytes: float,
        units: Collection[int],
        first: float,
        last: float,
        maker: int | None = None,
        crossings: float = 1,
    ) -> None:
        crossing_bytes = 0 if maker is None else crossings * size_bytes
        self.buffers.append(Buffer(size_bytes, tuple(units), first, last, maker, crossing_bytes))

    def hand_over(self, size_bytes: float, maker: int, taker: int) -> None:
        """Traffic alone, for a tensor that the two units' working memory already includes."""
        self.buffers.append(Buffer(0, (taker,), maker=maker, crossing_bytes=size_bytes))

    def put_home_first(self) -> None:
        """The units before it go to the end, and keep their times. Call it last."""
        count, home = len(self.units), self.home
        if not home:
            return
        self.units = self.units[home:] + self.units[:home]
        self.buffers = [
            replace(
                buffer,
                units=tuple((unit - home) % count for unit in buffer.units),
                maker=None if buffer.maker is None else (buffer.maker - home) % count,
            )
            for buffer in self.buffers
        ]
        self.home = 0


class Mode(NamedTuple):
    """How a plan's workers run a step."""

    modulation_once: bool = False  # for a picture, from weights that stay in host memory
    control_beside: bool = False  # on the last card, while the first starts on the transformer


class TokenShare(NamedTuple):
    """One rank's, where the tokens are split."""

    part: float = 1.0
    is_first: bool = True  # it encodes the prompts
    neighbours: int = 0  # its band of the VAE's rows has a margin for each


@dataclass(frozen=True)
class Workload:
    """The side of a request that decides memory and time."""

    width: int
    height: int
    steps: int = 28
    controls: int = 1  # with none, a loaded ControlNet stands idle
    guided: bool = True  # SDXL's classifier-free guidance, which doubles the batch
    loras: LoraSizes = field(default_factory=dict)
    pictures: int = 1  # that may be wanted at once
    tiles: int = 1  # of an upscale, each drawn as a picture of this size; with 0, none is
    batch: int = 1  # pictures in one call of a script. They run in turn, but are all held.
    previews: bool = False
    references: tuple[Size, ...] = ()  # sizes of the pictures whose tokens join a step
    encodes: int = 0  # pictures of the full size that the VAE encodes, beside controls and those
    passes: int = 1  # calls of the denoiser in a step
    control_passes: int = 1  # those of them for which the ControlNets run anew
    prompt_parts: int = 1  # the most times over that SDXL's text encoders may be filled
    prompt_tokens: int = 0  # beside those that are traced, where prompts are not padded
    download_bytes: dict[str, int] = field(default_factory=dict)  # by name, beside the stack's


@dataclass(frozen=True)
class Segments:
    """Working memory and traffic. Entry [i, j] is for a card that runs units i to j - 1."""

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
