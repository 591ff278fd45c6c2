"""Merges into int8 weights the updates that cannot run beside them, and rounds the sum once.

It starts from the weight in its file each time, so no earlier LoRA leaves a trace.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardstudio.checkpoints.loras.keys import Update
from shardstudio.checkpoints.loras.matching import Target
from shardstudio.runtime.loras.file import LoraFile
from shardstudio.runtime.loras.layers import Region, with_gains
from shardstudio.runtime.parallel.tensor import Ranges
from shardstudio.runtime.weights import loading, offload
from shardstudio.runtime.weights.int8 import UNROUNDED, Int8
from shardstudio.runtime.weights.packed import PackedLinear, Values
from shardstudio.runtime.weights.upload import upload, upload_into


class Merge(NamedTuple):
    place: int  # of its LoRA
    file: LoraFile
    update: Update
    target: Target
    gains: torch.Tensor | None


class MergedLayer:
    def __init__(self, layer: PackedLinear, base: Values, spot: loading.Spot) -> None:
        assert spot.card is not None
        self.merges: list[Merge] = []
        self._layer, self._base, self._card, self._streams = layer, base, spot.card, spot.streamed
        self._parameters = {n: t for n, t in layer._parameters.items() if n != "bias"}
        self._on_host = dict(offload.kept_on_host(layer))

    def merge(self, strengths: Sequence[float]) -> None:
        """``strengths`` is by the LoRAs' places."""
        if not any(strengths[merge.place] for merge in self.merges):
            self.restore()
            return
        layer, shape = self._layer, self._base.shape
        rows_of = functools.partial(self._rows, strengths)
        if self._streams:
            weight = Int8.empty(shape, torch.device("cpu"), layer.kind)
            layer._parameters.pop(UNROUNDED, None)
            loading.keep(layer, weight, streamed=True)
        else:
            weight = Int8(shape, layer.packed(shape[1]).tensors, layer.kind)
        weight.fill(rows_of, dither=isinstance(self._base, Int8))

    def restore(self) -> None:
        layer, base = self._layer, self._base
        if self._streams:
            layer._parameters.update(self._parameters)
            offload.kept_on_host(layer).clear()
            offload.kept_on_host(layer).update(self._on_host)
            return
        weight = Int8(base.shape, layer.packed(base.shape[1]).tensors, layer.kind)
        if isinstance(base, Int8):
            for name, tensor in weight.tensors.items():
                upload_into(tensor, [base.tensors[name]])
        else:
            weight.fill(self._base_rows)

    def _base_rows(self, run: range) -> torch.Tensor:
        return loading.in_float32(self._base.narrow(0, run.start, len(run)), self._card)

    def _rows(self, strengths: Sequence[float], run: range) -> torch.Tensor:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return upload([tensor], self._card, torch.float32)

        weight = self._base_rows(run)
        merged = weight.clone()
        for at, file, update, target, gains in self.merges:
            region = Region(_part_of(target.origin.rows, run), [range(update.shape[1])])
            delta = with_gains(file.delta(update, region, place), gains, region, place)
            delta.weigh([strengths[at]])
            delta.add_to(merged, weight)
        return merged


def _part_of(ranges: Ranges, run: range) -> Ranges:
    """Those of the ranges' rows that ``run`` counts, one after another."""
    parts, start = [], 0
    for own in ranges:
        parts.append(own[max(0, run.start - start) : max(0, run.stop - start)])
        start += len(own)
    return [part for part in parts if part]
