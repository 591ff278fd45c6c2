"""Each rank holds the whole model, runs a share of the tokens, and gathers all keys and values."""

from types import MappingProxyType

from shardstudio.checkpoints import Stack
from shardstudio.planning.strategies.strategy import Strategy


class SequenceParallel(Strategy):
    name = "sequence"
    summary = "Each GPU draws a share of one Flux picture. Ordinary PCIe is enough."
    worker = "shardstudio.runtime.parallel.sequence"
    refused = MappingProxyType({"pin": "each GPU needs every component"})
    has_ranks = True
    splits_tokens = True

    def group_sizes(self, stack: Stack, cards: int) -> range:
        return range(cards, 1, -1)

    def unsuited(self, stack: Stack, cards: int) -> str | None:
        if stack.family.exchange_overlap:
            return None
        return "The sequence strategy is for Flux only. Use auto or guidance."
