"""A network on the meta device, set up by the same code that sets up a real one."""

import json

import torch

from shardstudio.checkpoints import Part
from shardstudio.planning.cost.profile import Subject
from shardstudio.runtime.families import network_of
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.runtime.parallel.tensor import Division
from shardstudio.runtime.weights import loading


class CountingPeers(Peers):
    """Stands for the other ranks."""

    def __init__(self, count: int) -> None:
        super().__init__(0, [1.0] * count)
        self.summed_bytes: list[int] = []

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self.summed_bytes.append(tensor.nbytes)
        return tensor


class Specimen:
    def __init__(self, subject: Subject, ranks: int) -> None:
        self.subject, self.network = subject, network_of(subject.class_name)
        part = Part(subject.class_name, json.loads(subject.config_json))
        self.model = loading.build(part)
        self.network.fuse(self.model)
        self.units = self.network.units(self.model)
        self.peers = CountingPeers(ranks)
        division = Division(self.model, self.peers) if ranks > 1 else None
        spot = loading.Spot(torch.device("meta"), getattr(torch, subject.dtype))
        shard = division.shard if division else None
        loading.fill(part, self.model, lambda key: spot, shard)
        self.model.to("meta")
        self.weights = {
            path: list(self.model.get_submodule(path).parameters())
            for unit in self.units
            for piece in unit
            for path in piece.paths
        }
        if division:
            division.connect()
