"""One process, with a run of the model's blocks on each card. It needs only routing."""

from shardstudio.checkpoints import Stack
from shardstudio.planning.strategies.strategy import Strategy


class Stages(Strategy):
    name = "stages"
    summary = "Each GPU holds a part of the model, and several pictures pass through at once."
    least_cards = 1
    most_groups = 1

    def group_sizes(self, stack: Stack, cards: int) -> list[int]:
        return [cards]
