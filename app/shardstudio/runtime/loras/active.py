"""Keeps a rank's LoRAs as a request wants them."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.checkpoints.loras.keys import Update
from shardstudio.checkpoints.loras.matching import Layers, Target
from shardstudio.requests.tasks import Lora
from shardstudio.runtime.loras import dora, layers
from shardstudio.runtime.loras.file import LoraFile
from shardstudio.runtime.loras.layers import Delta, Region, Stacked, taken
from shardstudio.runtime.loras.merging import Merge, MergedLayer
from shardstudio.runtime.placed import PlacedNetworks
from shardstudio.runtime.weights.files import Weights
from shardstudio.runtime.weights.int8 import Int8
from shardstudio.runtime.weights.packed import PackedLinear
from shardstudio.runtime.weights.upload import upload


@dataclass
class _Vector:
    """A bias, a norm's weight or a table. It is small, so its changes are simply added to it."""

    own: torch.Tensor
    changes: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # with the LoRA's place


class _Weighted(NamedTuple):
    places: list[int]  # of its LoRAs
    delta: Delta


class Loras:
    def __init__(self, networks: PlacedNetworks, stack: Stack, home: torch.device) -> None:
        self._networks, self._stack, self._home = networks, stack, home
        self._files: list[Path] = []
        self._weights: list[float] = []
        self._deltas: dict[nn.Module, list[_Weighted]] = {}
        self._merged: dict[nn.Module, MergedLayer] = {}
        self._vectors: dict[tuple[nn.Module, str], _Vector] = {}

    @property
    def state(self) -> tuple[object, ...]:
        return *self._files, *self._weights

    def apply(self, loras: Sequence[Lora]) -> None:
        """The engine runs no other picture in this process while the LoRAs change.

        The files are the engine's copies, so one path always has the same content.
        """
        files, weights = [Path(lora.source) for lora in loras], [lora.weight for lora in loras]
        try:
            # A layer is still merged without a LoRA if its restoring has failed.
            if files != self._files or (self._merged and not self._weights):
                self._unload()
                self._load_all(files)
            if weights != self._weights:
                self._weigh(weights)
        except Exception:
            self._unload()
            raise

    def _load_all(self, files: list[Path]) -> None:
        for place, path in enumerate(files):
            self._load(place, path)
        for layer, own in self._deltas.items():
            beside = [each for each in own if each.delta.runs_beside]
            if len(beside) > 1 and not isinstance(layer, nn.Conv2d):
                places = [place for each in beside for place in each.places]
                own[:] = [each for each in own if not each.delta.runs_beside]
                own.append(_Weighted(places, Stacked([each.delta for each in beside])))
            for each in own:
                layers.attach(layer, each.delta)
        self._files = files

    def _weigh(self, weights: list[float]) -> None:
        for places, delta in itertools.chain(*self._deltas.values()):
            delta.weigh([weights[place] for place in places])
        for merged in self._merged.values():
            merged.merge(weights)
        for (layer, name), vector in self._vectors.items():
            total = vector.own + sum(weights[at] * change for at, change in vector.changes)
            layer._parameters[name] = nn.Parameter(total, requires_grad=False)
        self._weights = weights

    def _unload(self) -> None:
        for layer in self._deltas:
            layers.detach(layer)
        for (layer, name), vector in self._vectors.items():
            layer._parameters[name] = vector.own  # type: ignore[assignment]
        self._files, self._weights, self._deltas, self._vectors = [], [], {}, {}
        for layer in list(self._merged):  # last, and one by one, since it needs room on the card
            self._merged[layer].restore()
            del self._merged[layer]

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
                is_int8 = isinstance(layer, PackedLinear) and layer.format is Int8
                if update.factors and is_int8 and not update.is_low_rank:
                    merged = self._merged_layer(layer, target, base(target.component))
                    merged.merges.append(Merge(place, file, update, target, gains))
                elif update.factors:
                    delta = self._delta(file, update, target, layer, gains)
                    self._deltas.setdefault(layer, []).append(_Weighted([place], delta))
                for name, change in self._changes(file, update, target, layer).items():
                    self._vectors[layer, name].changes.append((place, change))

    def _merged_layer(self, layer: PackedLinear, target: Target, base: Weights) -> MergedLayer:
        if layer not in self._merged:
            key = f"{target.path}.weight"
            spot = self._networks.spots(target.component)(key)
            self._merged[layer] = MergedLayer(layer, base[key], spot)
        return self._merged[layer]

    def _delta(
        self, file: LoraFile, update: Update, target: Target, layer: Any, gains: torch.Tensor | None
    ) -> Delta:
        like = layer if isinstance(layer, PackedLinear) else layer.weight
        # A weight in fp8 is widened for its call, and so are its updates.
        dtype = like.dtype if like.dtype.itemsize > 1 else self._networks.dtype(target.component)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            return upload([tensor], like.device, dtype)

        columns = math.prod(target.shape[1:]) if update.is_low_rank else update.shape[1]
        region = Region(target.origin.rows, [range(columns)])
        if division := self._networks.divisions.get(target.component):
            region = Region(*division.share(target.path, *region))
        return layers.with_gains(file.delta(update, region, place), gains, region, place)

    def _changes(
        self, file: LoraFile, update: Update, target: Target, layer: Any
    ) -> Mapping[str, torch.Tensor]:
        roles = {"up_bias": "bias", "diff_bias": "bias"}
        if not update.factors:
            roles |= {"diff": target.table or "weight", "new_weight": "weight"}
        division, changes = self._networks.divisions.get(target.component), {}
        for role in roles.keys() & update.keys.keys():
            name = roles[role]
            own = self._vectors.setdefault((layer, name), _Vector(layer._parameters[name])).own
            values = file.tensor(update.keys[role])
            values = values.view(own.shape) if target.table else values
            values = taken(values, target.origin.rows, 0)
            if division:
                (values,) = division.shard(f"{target.path}.{name}", values)
            change = upload([values], own.device, own.dtype)
            if role == "new_weight":
                change -= own
            changes[name] = change * (file.scale(update) if role == "up_bias" else 1)
        return changes
