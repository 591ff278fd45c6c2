"""Keeps a rank's LoRAs as a request wants them."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.checkpoints.loras.keys import Update
from shardstudio.checkpoints.loras.matching import Layers, Target
from shardstudio.requests.tasks import Lora
from shardstudio.runtime.loras import dora, layers
from shardstudio.runtime.loras.file import LoraFile
from shardstudio.runtime.loras.layers import Delta, Region, taken
from shardstudio.runtime.placed import PlacedNetworks
from shardstudio.runtime.weights.files import Weights
from shardstudio.runtime.weights.packed import PackedLinear
from shardstudio.runtime.weights.upload import upload


@dataclass
class _Vector:
    """A bias or a norm's weight. It is small, so its changes are simply added to it."""

    own: torch.Tensor
    changes: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # with the LoRA's place


class Loras:
    def __init__(self, networks: PlacedNetworks, stack: Stack, home: torch.device) -> None:
        self._networks, self._stack, self._home = networks, stack, home
        self._files: list[Path] = []
        self._weights: list[float] = []
        self._deltas: list[tuple[int, nn.Module, Delta]] = []  # each with its LoRA's place
        self._vectors: dict[tuple[nn.Module, str], _Vector] = {}

    @property
    def state(self) -> tuple[object, ...]:
        return *self._files, *self._weights

    def apply(self, loras: Sequence[Lora]) -> None:
        """The engine runs no other picture in this process while the LoRAs change.

        The files are the engine's copies, so one path always has the same content.
        """
        files, weights = [Path(lora.source) for lora in loras], [lora.weight for lora in loras]
        if files != self._files:
            self._unload()
            try:
                for place, path in enumerate(files):
                    self._load(place, path)
            except Exception:
                self._unload()
                raise
            self._files = files
        if weights != self._weights:
            for place, _, delta in self._deltas:
                delta.strength = weights[place]
            for (layer, name), vector in self._vectors.items():
                total = vector.own + sum(weights[at] * change for at, change in vector.changes)
                layer._parameters[name] = nn.Parameter(total, requires_grad=False)
            self._weights = weights

    def _unload(self) -> None:
        for _, layer, _ in self._deltas:
            layers.detach(layer)
        for (layer, name), vector in self._vectors.items():
            layer._parameters[name] = vector.own  # type: ignore[assignment]
        self._files, self._weights, self._deltas, self._vectors = [], [], [], {}

    @functools.cached_property
    def _layers(self) -> Layers:
        return Layers(self._stack, self._networks.layouts)

    def _load(self, place: int, path: Path) -> None:
        file = LoraFile(path)

        @functools.cache
        def base(component: str) -> Weights:
            return Weights(self._stack.networks[component], self._networks.layouts[component])

        for update, targets in self._layers.match(path.name, file.shapes).placed:
            gains = None
            if update.factors and "magnitude" in update.keys:
                gains = dora.gains(file, update, targets, base(targets[0].component), self._home)
            for target in targets:
                layer = self._networks.models[target.component].get_submodule(target.path)
                if update.factors:
                    delta = self._delta(file, update, target, layer, gains)
                    layers.attach(layer, delta)
                    self._deltas.append((place, layer, delta))
                for name, change in self._changes(file, update, target, layer).items():
                    self._vectors[layer, name].changes.append((place, change))

    def _delta(
        self, file: LoraFile, update: Update, target: Target, layer: Any, gains: torch.Tensor | None
    ) -> Delta:
        is_packed = isinstance(layer, PackedLinear)
        like = layer.data if is_packed else layer.weight
        # A weight in fp8 is widened for its call, and so are its updates.
        dtype = layer.dtype if is_packed else like.dtype
        dtype = dtype if dtype.itemsize > 1 else self._networks.dtype(target.component)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            return upload([tensor], like.device, dtype)

        columns = math.prod(target.shape[1:]) if update.is_low_rank else update.shape[1]
        region = Region(target.origin.rows, [range(columns)])
        if division := self._networks.divisions.get(target.component):
            region = Region(*division.share(target.path, *region))
        delta = file.delta(update, region, place)
        if gains is not None:
            is_by_column = len(gains) == 1 and gains.shape[1] > 1
            own = taken(gains, region.columns, 1) if is_by_column else taken(gains, region.rows, 0)
            delta.gain = nn.Parameter(place(own), requires_grad=False)
        return delta

    def _changes(
        self, file: LoraFile, update: Update, target: Target, layer: Any
    ) -> Mapping[str, torch.Tensor]:
        roles = {"up_bias": "bias", "diff_bias": "bias"}
        if not update.factors:
            roles |= {"diff": "weight", "new_weight": "weight"}
        division, changes = self._networks.divisions.get(target.component), {}
        for role in roles.keys() & update.keys.keys():
            name = roles[role]
            own = self._vectors.setdefault((layer, name), _Vector(layer._parameters[name])).own
            values = taken(file.tensor(update.keys[role]), target.origin.rows, 0)
            if division:
                (values,) = division.shard(f"{target.path}.{name}", values)
            change = upload([values], own.device, own.dtype)
            if role == "new_weight":
                change -= own
            changes[name] = change * (file.scale(update) if role == "up_bias" else 1)
        return changes
