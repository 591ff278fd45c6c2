"""The strategies. docs/architecture.md says how to add one."""

from shardstudio.errors import BadInput
from shardstudio.planning.hardware.cards import Host
from shardstudio.planning.strategies.guidance import Guidance
from shardstudio.planning.strategies.replicas import Replicas
from shardstudio.planning.strategies.sequence import SequenceParallel
from shardstudio.planning.strategies.stages import Stages
from shardstudio.planning.strategies.strategy import FEATURES, Strategy
from shardstudio.planning.strategies.tensor import Tensor
from shardstudio.settings import Hardware

STAGES, REPLICAS = Stages(), Replicas()
STRATEGIES: dict[str, Strategy] = {
    s.name: s for s in (STAGES, REPLICAS, Guidance(), Tensor(), SequenceParallel())
}

__all__ = ["FEATURES", "REPLICAS", "STAGES", "STRATEGIES", "Strategy", "check_strategy"]


def check_strategy(host: Host, hardware: Hardware) -> None:
    """Raises BadInput if the strategy that is named cannot keep to the other settings."""
    strategy, cards = STRATEGIES.get(hardware.strategy), len(host.selected(hardware).cards)
    if strategy and (reason := strategy.conflict(hardware, cards)):
        raise BadInput(reason)
