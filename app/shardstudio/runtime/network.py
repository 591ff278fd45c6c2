"""What the runtime must be told of a class: where it may be cut, and what to call it with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from shardstudio.planning.cost.profile import Subject


class Modules(NamedTuple):
    """Those of one piece. The first gives the piece its name."""

    paths: tuple[str, ...]
    is_block: bool = False


Units = list[list[Modules]]  # in the order that they run


class Cut(NamedTuple):
    """The arguments of some modules that have an entry for each token, by name or by position."""

    modules: str  # a pattern of their paths
    # These begin a split. Their tokens are the last dimension but one, and the picture's go first.
    states: tuple[str | int, ...] = ()
    by_token: Mapping[str | int, int] = MappingProxyType({})  # the others, with that dimension


class TokenRow(NamedTuple):
    """How a class's tokens are split between ranks."""

    cuts: tuple[Cut, ...]
    joined: str = "(?!)"  # a pattern of the modules whose output is gathered, which ends a split
    own_tokens: int = 0  # that the model puts before the others, on every rank


@dataclass(frozen=True)
class Example:
    """Makes the arguments for a picture of so many rows and columns of tokens."""

    subject: Subject
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def floats(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or getattr(torch, self.subject.dtype), device="meta")

    def integers(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int64, device="meta")

    def picture(self, channels: int, scale: int, batch: int = 1) -> torch.Tensor:
        return self.floats(batch, channels, self.rows * scale, self.columns * scale)


@dataclass(frozen=True)
class Network:
    """Each function takes the model."""

    units: Callable[[Any], Units]
    arguments: Callable[[Any, Example], dict[str, Any]]
    patch: Callable[[Any], int] = lambda model: 1  # the latents along one side of a token
    fuse: Callable[[Any], None] = lambda model: None  # swaps in layers that use fused kernels
    token_row: Callable[[Any], TokenRow] = lambda model: TokenRow(())  # for the sequence strategy
    set_tiles: Callable[[Any, int], None] = lambda vae, side: None  # for when it works in tiles
    batch: int = 1
    sees_picture: bool = True  # or else a prompt's further tokens: its example has several sizes
    most_ranks: Callable[[Any], int] = lambda model: 1  # that its weights can be divided between
    # For the tensor strategy: how each layer is divided, by its path with * for the numbers.
    divided_layers: Callable[[Any], Mapping[str, Any]] = lambda model: {}
    # Of a block: those whose ``linear`` never sees the latents, and so need run only once.
    modulated_norms: Callable[[Any], list[Any]] = lambda block: []
    # As a ControlNet's control, or as the references that a text encoder sees at their own size.
    takes_pixels: Callable[[Any], bool] = lambda model: False
    # From the name of a ControlNet's output to the denoiser's argument for it.
    residual_name: Callable[[Any], str] = str
    # A ControlNet's outputs that the denoiser's blocks take in turn, and not each for a run.
    taken_in_turn: Callable[[Any], tuple[str, ...]] = lambda model: ()


def children(model: Any, *lists: str) -> list[str]:
    return [f"{path}.{index}" for path in lists for index in range(len(model.get_submodule(path)))]


def block_units(model: Any, *lists: str) -> Units:
    return [[Modules((path,), is_block=True)] for path in children(model, *lists)]


def swap_layers(model: Any, stock: Any, replacement: Callable[[Any], Any]) -> None:
    """Each layer of a class, for one that takes over its weights."""
    for holder in list(model.modules()):
        for name, layer in holder.named_children():
            if isinstance(layer, stock):
                setattr(holder, name, replacement(layer))


def present(model: Any, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if getattr(model, name, None) is not None)


def with_ends(model: Any, stem: str, units: Units, head: Sequence[str] = ()) -> Units:
    """The stem is named, and also takes each child with weights that is in no other piece."""
    if head:
        units[-1].append(Modules(tuple(head)))
    taken = {path.split(".")[0] for unit in units for piece in unit for path in piece.paths}
    others = [
        name
        for name, child in model.named_children()
        if name not in {stem, *taken} and [*child.parameters(), *child.buffers()]
    ]
    units[0].insert(0, Modules((stem, *others)))
    return units


def layer_units(model: Any, stem: tuple[str, ...], layers: str, head: str) -> Units:
    units = [[Modules(stem)], *([Modules((path,))] for path in children(model, layers))]
    units[-1].append(Modules((head,)))
    return units
