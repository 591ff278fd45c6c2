"""A network on the meta device, set up by the same code that sets up a real one."""

import json
from typing import cast

import peft
import torch
from torch import nn

from app.checkpoints import Part
from app.checkpoints.lora_sizes import lora_sizes
from app.planning.profile import LoraOn, Subject
from app.worker import loading
from app.worker.strategies.peers import Peers
from app.worker.strategies.tensor import Division
from app.worker.tracing.networks import network_of

_LORA_RANK = 16  # any will do: the peak comes after the narrow tensor is freed


class CountingPeers:
    """Stands for the other ranks."""

    rank = 0

    def __init__(self, count: int) -> None:
        self.count = count
        self.summed_bytes: list[int] = []

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self.summed_bytes.append(tensor.nbytes)
        return tensor


class Specimen:
    def __init__(self, subject: Subject, ranks: int) -> None:
        self.subject, self.network = subject, network_of(subject.class_name)
        part = Part(subject.class_name, json.loads(subject.config_json))
        self.model = loading.build(part)
        self.units = self.network.units(self.model)
        self.peers = CountingPeers(ranks)
        division = Division(self.model, cast(Peers, self.peers)) if ranks > 1 else None
        spot = loading.Spot(torch.device("meta"), getattr(torch, subject.dtype))
        shard = division.shard if division else None
        for _ in loading.fill("", part, self.model, lambda key: spot, shard):
            pass
        self.model.to("meta")
        # Before any LoRA, whose real size comes from its file.
        self.weights = {
            path: list(self.model.get_submodule(path).parameters())
            for unit in self.units
            for piece in unit
            for path in piece.paths
        }
        if subject.lora != LoraOn.NOTHING:
            self._add_lora()
        if division:
            division.connect()

    def _add_lora(self) -> None:
        paths = []
        for path, layer in self.model.named_modules():
            (size,) = lora_sizes([{f"{path}.lora_A.weight": (1,)}]).values()
            wanted = self.subject.lora == LoraOn.EVERYTHING or not size.on_mlp
            if wanted and isinstance(layer, (nn.Linear, nn.Conv2d)):
                paths.append(path)
            if isinstance(layer, nn.Linear):  # so that a divided layer gets a divided adapter
                layer.out_features, layer.in_features = layer.weight.shape
        config = peft.LoraConfig(r=_LORA_RANK, target_modules=paths, init_lora_weights=False)
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, self.model)
        for name, adapter in self.model.named_modules():
            if name.endswith((".lora_A", ".lora_B")):  # on meta, peft leaves them in float32
                adapter.to(getattr(torch, self.subject.dtype))
        self.model.eval().requires_grad_(False)
