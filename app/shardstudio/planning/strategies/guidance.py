"""Each of two ranks runs one half of classifier-free guidance."""

from collections.abc import Sequence
from types import MappingProxyType

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.graph import Workload
from shardstudio.planning.hardware.cards import Card, Host
from shardstudio.planning.strategies.strategy import Strategy


class Guidance(Strategy):
    name = "guidance"
    summary = "Two GPUs each run one half of SDXL's guidance."
    worker = "shardstudio.runtime.parallel.guidance"
    refused = MappingProxyType(
        {
            "block cache": "it is for Flux, and guidance is for SDXL",
            "pin": "each half needs every component",
        }
    )
    has_ranks = True
    splits_batch = True

    def group_sizes(self, stack: Stack, cards: int) -> list[int]:
        return [2]

    def may_pay(self, work: Workload, host: Host, cards: Sequence[Card]) -> bool:
        return work.guided

    def unsuited(self, stack: Stack, cards: int) -> str | None:
        if stack.family.batches_guidance:
            return None
        return "The guidance strategy is for SDXL only. Use auto or stages."
