"""What a strategy may do to one rank's models."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.runtime.parallel.peers import Peers

Ranges = Sequence[range]


class Divides(Protocol):
    """One rank's share of a model."""

    def shard(self, key: str, values: Any) -> list[Any]: ...

    def share(self, path: str, rows: Ranges, columns: Ranges) -> tuple[Ranges, Ranges]: ...

    def connect(self) -> None: ...


class Hooks:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    def divide(self, model: nn.Module) -> Divides:
        """For each component that the plan divides, before its weights load."""
        raise NotImplementedError(f"{type(self).__name__} divides no weights")

    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        """Once the weights are loaded."""
