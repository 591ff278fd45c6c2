"""A way for several GPUs to share the work. Its hooks, if it has any, are in the worker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, get_args

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.graph import Workload
from shardstudio.planning.hardware.cards import Card, Host
from shardstudio.settings import Hardware, StrategyName, setting_text

Feature = Literal["LoRA", "fp8", "streaming", "compile", "block cache", "pin"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
# What a refusal calls each, and how to do without it.
_WORDING: dict[Feature, tuple[str, str]] = {
    "LoRA": ("a LoRA", "Remove it"),
    "fp8": (setting_text("fp8"), "Switch that off"),
    "streaming": ("streamed weights", "Choose a smaller model"),
    "compile": (setting_text("compile"), "Switch that off"),
    "block cache": (setting_text("block_cache"), "Set that to 0"),
    "pin": (setting_text("pin"), "Clear them"),
}


class Strategy(ABC):
    name: StrategyName
    summary: str
    worker: str | None = None  # the module of its hooks
    refused: Mapping[Feature, str] = MappingProxyType({})  # each with the reason

    least_cards = 2
    least_groups = 1
    most_groups: int | None = None
    has_ranks = False  # each card of a group has a process, and they exchange tensors
    splits_batch = False  # each rank runs its share of the denoiser's batch
    splits_tokens = False  # or of its tokens and of the VAE's rows, by its card's speed

    @abstractmethod
    def group_sizes(self, stack: Stack, cards: int) -> Sequence[int]:
        """Cards for one picture, the most wanted first."""

    def divided(self, stack: Stack, ranks: int) -> frozenset[str]:
        """The components of which each rank holds a share. It holds the others whole."""
        return frozenset()

    def may_pay(self, work: Workload, host: Host, cards: Sequence[Card]) -> bool:
        """Whether ``auto`` should weigh a group of ranks on these cards."""
        return True

    def unsuited(self, stack: Stack, cards: int) -> str | None:
        """Why it cannot run this model on so many cards, if it cannot."""
        return None

    def refusal(self, feature: Feature) -> str | None:
        if not (reason := self.refused.get(feature)):
            return None
        what, remedy = _WORDING[feature]
        return (
            f"The {self.name} strategy cannot be used with {what}: {reason}. {remedy}, or use "
            "auto or stages."
        )

    def conflict(self, hardware: Hardware, cards: int) -> str | None:
        """Why it cannot keep to these settings, whatever the model."""
        return self._too_few(cards) or (self.refusal("pin") if hardware.pin else None)

    def _too_few(self, cards: int) -> str | None:
        if cards < self.least_cards:
            return f"The {self.name} strategy needs at least two GPUs. Use auto or stages."
        return None

    def obstacle(self, stack: Stack, hardware: Hardware, cards: int) -> str | None:
        """Why it cannot run this model with these settings, if it cannot."""
        if reason := self._too_few(cards):
            return reason
        used: dict[Feature, object] = {
            "fp8": hardware.fp8,
            "compile": hardware.compile,
            "block cache": hardware.block_cache and stack.family.has_block_cache,
            "pin": hardware.pin.keys() & stack.networks.keys(),
        }
        refusals = (self.refusal(feature) for feature, is_used in used.items() if is_used)
        return self.unsuited(stack, cards) or next(filter(None, refusals), None)
