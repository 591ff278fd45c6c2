"""A model as the planner sees it: weights, arithmetic, and the tensors alive along the way."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardstudio.checkpoints.loras.sizes import LoraSizes

BETWEEN = 0.5

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Count:
    """Parameters, by how they may be stored."""

    total: int = 0
    matrices: int = 0  # weights of two or more dimensions, which fp8 storage shrinks
    divisible: int = 0  # those that the tensor strategy divides between its ranks
    float32: int = 0  # divisible ones that stay in float32 beside float16
    modulation: int = 0  # those of the layers that never see the latents, with their biases
    modulation_outputs: int = 0  # what those layers give in one step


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
    calls: int = 1  # in a step; the figures above are for all of them

    @property
    def component(self) -> str:
        return self.pieces[0].component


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
    first: float
    last: float
    maker: int | None = None
    crossings: int = 1  # of a copy, in a step

    @property
    def crossing_bytes(self) -> float:
        return 0 if self.maker is None else self.crossings * self.size_bytes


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
        crossings: int = 1,
    ) -> None:
        self.buffers.append(Buffer(size_bytes, tuple(units), first, last, maker, crossings))

    def hand_over(self, size_bytes: float, maker: int, taker: int) -> None:
        """Traffic alone, for a tensor that the two units' working memory already includes."""
        self.hold(size_bytes, [taker], 1, 0, maker)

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
    previews: bool = False
    references: tuple[Size, ...] = ()  # sizes of the pictures whose tokens join a step
    encodes: int = 0  # pictures of the full size that the VAE encodes, beside controls and those
    passes: int = 1  # calls of the denoiser in a step
    prompt_parts: int = 1  # the most times over that SDXL's text encoders may be filled
    download_bytes: dict[str, int] = field(default_factory=dict)  # by name, beside the stack's
