"""Several copies of the model, each in stages on as few cards as it needs."""

from types import MappingProxyType

from shardstudio.checkpoints import Stack
from shardstudio.planning.strategies.strategy import Strategy


class Replicas(Strategy):
    name = "replicas"
    summary = "Each copy of the model draws pictures of its own."
    refused = MappingProxyType({"pin": "each copy of the model needs every component"})
    least_groups = 2

    def group_sizes(self, stack: Stack, cards: int) -> range:
        return range(1, cards // 2 + 1)
