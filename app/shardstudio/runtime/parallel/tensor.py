"""Divides a model's linear layers between ranks, as plain tensors.

DTensor would cost several times a step's host time, so each rank keeps its slices and the
row-split layers all-reduce their outputs.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardstudio.runtime.families import network_of
from shardstudio.runtime.parallel.peers import Peers

Ranges = Sequence[range]


class Division:
    """One rank's share of a model. It is made before the weights load."""

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._model, self._peers = model, peers
        plan = network_of(type(model).__name__).divided_layers(model)
        self._styles: dict[str, str] = {}
        self._side_by_side: dict[str, list[int]] = {}
        for path, layer in model.named_modules():
            pattern = re.sub(r"(?<=blocks\.)\d+|(?<=block\.)\d+|(?<=layer\.)\d+", "*", path)
            if style := plan.get(pattern):
                self._styles[path] = style if isinstance(style, str) else "rowwise"
                self._side_by_side[path] = getattr(layer, "_tp_packed_row_blocks", [])

    def shard(self, key: str, values: Any) -> list[Any]:
        """This rank's part, as views, so that a streamed weight can stay in its file."""
        path, _, kind = key.rpartition(".")
        style = self._styles.get(path)
        if style is None:
            return [values]
        if style == "colwise":
            return [self._mine(values, 0)]
        if kind == "bias":  # outputs are summed, so it must be added once
            return [values if self._peers.rank == 0 else torch.zeros_like(values)]
        _, columns = self.share(path, (), [range(values.shape[1])])
        return [values.narrow(1, own.start, len(own)) for own in columns]

    def share(self, path: str, rows: Ranges, columns: Ranges) -> tuple[Ranges, Ranges]:
        """Those of a layer's rows and columns that are this rank's."""
        if path not in self._styles:
            return rows, columns
        if self._styles[path] == "colwise":
            return [self._part_of(own) for own in rows], columns
        # Such a layer takes two inputs side by side, and each of them is divided.
        if widths := self._side_by_side[path]:
            ends = itertools.accumulate(widths, initial=0)
            columns = [range(*pair) for pair in itertools.pairwise(ends)]
        return rows, [self._part_of(own) for own in columns]

    def connect(self) -> None:
        """Once the weights are loaded."""
        for path, style in self._styles.items():
            layer = self._model.get_submodule(path)
            if style == "rowwise_split_input":
                layer.register_forward_pre_hook(self._take_share)
            if style.startswith("rowwise"):
                layer.register_forward_hook(self._add_up)

    def _take_share(self, layer: nn.Module, args: Any) -> Any:
        return (self._mine(args[0], -1),)

    def _add_up(self, layer: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        return self._peers.sum(output)

    def _mine(self, values: Any, dim: int) -> Any:
        own = self._part_of(range(values.shape[dim]))
        return values.narrow(dim, own.start, len(own))

    def _part_of(self, whole: range) -> range:
        length = len(whole) // self._peers.count
        return whole[self._peers.rank * length :][:length]
