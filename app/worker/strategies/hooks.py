"""What a strategy may do to one rank's models."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn

from app.checkpoints import Stack
from app.worker.strategies.peers import Peers
from app.worker.upload import Slices


class Divides(Protocol):
    """One rank's share of a model."""

    def shard(self, key: str, tensor: torch.Tensor) -> Slices: ...

    def shard_loras(self) -> None: ...

    def connect(self) -> None: ...


class Hooks:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    def divide(self, model: nn.Module) -> Divides:
        """For each component that the plan divides, before its weights load."""
        raise NotImplementedError(f"{type(self).__name__} divides no weights")

    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        """Once the weights are loaded."""
