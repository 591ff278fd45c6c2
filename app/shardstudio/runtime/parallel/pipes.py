"""Ranks as processes that exchange through pipes, for a strategy that sends little.

It needs no torch.distributed, and unlike threads, each rank has an interpreter of its own.
"""

import pickle
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from shardstudio.runtime.parallel.peers import Exchange, Peers


class PipePeers(Peers):
    def __init__(self, rank: int, shares: Sequence[float], pipes: Mapping[int, Connection]) -> None:
        """``pipes`` has this rank's end of the pipe to each other rank."""
        super().__init__(rank, shares)
        self._pipes = pipes

    def start_gathering(self, own: torch.Tensor, counts: Sequence[int], dim: int) -> Exchange:
        """It has ended when this returns."""
        parts = self.gather_objects(own.to("cpu", copy=True))  # a view would send all that it views
        return Exchange(torch.cat(parts, dim), device=own.device)

    def gather_objects(self, own: Any) -> list[Any]:
        message = pickle.dumps(own)  # a pipe's own pickler would move tensors to shared memory
        objects = [own] * self.count
        for peer, pipe in sorted(self._pipes.items()):
            # In turn, since a pipe holds little and both would wait if both sent.
            if self.rank < peer:
                pipe.send_bytes(message)
            objects[peer] = pickle.loads(pipe.recv_bytes())
            if self.rank > peer:
                pipe.send_bytes(message)
        return objects
