"""Each rank holds a share of every large layer, and the ranks sum their outputs."""

from collections.abc import Sequence
from types import MappingProxyType

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.graph import Workload
from shardstudio.planning.hardware.cards import Card, Host
from shardstudio.planning.strategies.strategy import Strategy
from shardstudio.settings import COMPONENT_LABELS

_LINK_BYTES_PER_SECOND = 4e9  # where it breaks even


class Tensor(Strategy):
    name = "tensor"
    summary = "Every GPU works on every layer of Flux. It needs fast links."
    worker = "shardstudio.runtime.parallel.tensor"
    refused = MappingProxyType(
        {
            "block cache": "GPUs that disagree on skipping a step would wait for ever",
            "compile": "the GPUs exchange results inside each block",
            "pin": "each GPU needs every component",
        }
    )
    has_ranks = True

    def group_sizes(self, stack: Stack, cards: int) -> list[int]:
        return [size for size in _by_heads(stack, cards) if not self._uncut(stack, size)]

    def divided(self, stack: Stack, ranks: int) -> frozenset[str]:
        return stack.family.divided(stack.configs, ranks)

    def may_pay(self, work: Workload, host: Host, cards: Sequence[Card]) -> bool:
        return host.collective_speed(card.index for card in cards) >= _LINK_BYTES_PER_SECOND

    def unsuited(self, stack: Stack, cards: int) -> str | None:
        if not stack.family.head_counts(stack.configs):
            return "The tensor strategy is for FLUX.1 only. Use auto or stages."
        if not (sizes := _by_heads(stack, cards)):
            return (
                "The tensor strategy needs a number of GPUs that divides the model's attention "
                "heads. Use auto or sequence."
            )
        if not self.group_sizes(stack, cards):
            return (
                f"The tensor strategy cannot divide {self._uncut(stack, sizes[-1])} between "
                f"{sizes[-1]} GPUs: that would cut its blocks of values. Use auto or sequence."
            )
        return None

    def _uncut(self, stack: Stack, ranks: int) -> str | None:
        """A quantised network whose rows these ranks cannot share."""
        for name in sorted(self.divided(stack, ranks)):
            if (kept := stack.networks[name].quantised) and kept.column_blocks % ranks:
                return f"the {COMPONENT_LABELS[name]} ({kept.format.title})"
        return None


def _by_heads(stack: Stack, cards: int) -> list[int]:
    heads = stack.family.head_counts(stack.configs)
    return [size for size in range(cards, 1, -1) if all(n % size == 0 for n in heads)]
