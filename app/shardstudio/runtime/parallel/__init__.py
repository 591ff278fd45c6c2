"""The hooks of the strategies in which several ranks work on one picture."""

from collections.abc import Mapping
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.runtime.parallel.peers import Peers


class Hooks:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        """Once the weights are loaded."""

    def start_picture(self, *, is_guided: bool) -> None:
        """With guidance, a step has a half for the negative prompt."""
