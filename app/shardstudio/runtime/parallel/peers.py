"""What a rank may ask of the other ranks of its group, however they are connected."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Exchange:
    """A gather that may still be on its way."""

    whole: torch.Tensor
    works: Sequence[Any] = ()  # each has ``wait()``
    device: torch.device | None = None  # that it is wanted on

    @torch.compiler.disable
    def result(self) -> torch.Tensor:
        """The current stream waits for it. On GPUs the host does not."""
        for work in self.works:
            work.wait()
        return self.whole.to(self.device)


class Peers:
    """A kind of rank writes the first two methods. All ranks must make the same calls."""

    def __init__(self, rank: int, shares: Sequence[float]) -> None:
        """``shares`` has each rank's part of the work."""
        self.rank, self.count, self.shares = rank, len(shares), shares

    def start_gathering(self, own: torch.Tensor, counts: Sequence[int], dim: int) -> Exchange:
        """``counts`` has each rank's length along ``dim``. The current stream goes on meanwhile."""
        raise NotImplementedError

    def gather_objects(self, own: Any) -> list[Any]:
        """Every rank's, through host memory."""
        raise NotImplementedError

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, joined along the first dimension in rank order."""
        return self.start_gathering(tensor, [len(tensor)] * self.count, dim=0).result()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites ``tensor``."""
        return tensor.copy_(self.gather(tensor[None]).sum(dim=0))

    def agree_to_stop(self, wish: bool, position: tuple[int, int]) -> bool:
        """All ranks stop together or not at all.

        A rank that ran on alone would pair its next picture with the others' old one, and all
        would return wrong pictures without an error. ``position`` proves that none has.
        """
        rows = self.gather_objects((wish, *position))
        if any(tuple(row[1:]) != position for row in rows):
            raise RuntimeError("the ranks of the group are out of step")
        return any(row[0] for row in rows)
