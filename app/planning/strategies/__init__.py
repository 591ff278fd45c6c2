"""The strategies. docs/architecture.md says how to add one."""

from app.errors import BadInput
from app.planning.cards import Host
from app.planning.strategies.guidance import Guidance
from app.planning.strategies.replicas import Replicas
from app.planning.strategies.sequence import SequenceParallel
from app.planning.strategies.stages import Stages
from app.planning.strategies.strategy import FEATURES, Strategy
from app.planning.strategies.tensor import Tensor
from app.settings import Hardware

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
