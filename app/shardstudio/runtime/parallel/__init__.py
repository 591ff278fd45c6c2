"""The hooks of the strategies in which several ranks work on one picture."""

import importlib

from shardstudio.planning.strategies import STRATEGIES
from shardstudio.runtime.parallel.hooks import Hooks
from shardstudio.runtime.parallel.peers import Peers


def hooks_of(strategy: str, peers: Peers) -> Hooks:
    """The strategy's module names its Hooks class ``hooks``."""
    module = STRATEGIES[strategy].worker
    assert module is not None
    return importlib.import_module(module).hooks(peers)
