"""The values of a LoRA file, and how strongly its trainer meant each update to act."""

from collections.abc import Callable
from pathlib import Path

import torch

from shardstudio.checkpoints.files.headers import read_entries
from shardstudio.checkpoints.loras.keys import Factor, Update, updates_in
from shardstudio.runtime.loras.layers import Delta, KroneckerDelta, Region, taken
from shardstudio.runtime.loras.strengths import scales_of
from shardstudio.runtime.weights.files import MappedFile

Place = Callable[[torch.Tensor], torch.Tensor]  # copies a tensor to where it is kept


class LoraFile:
    def __init__(self, path: Path) -> None:
        self._entries, self._file = read_entries(path), MappedFile(path)
        self.shapes = {key: entry.shape for key, entry in self._entries.items()}
        self._scales = scales_of(path, updates_in(self.shapes)[0], self.tensor)

    def tensor(self, key: str) -> torch.Tensor:
        return self._file.tensor(self._entries[key])

    def delta(self, update: Update, region: Region, place: Place) -> Delta:
        scale = self.scale(update)
        if update.is_kronecker:
            outer, inner = (place(self._whole(factor)) for factor in update.factors)
            return KroneckerDelta(outer, inner, scale, region)
        factors = []
        for factor in update.factors:
            first, *others = self._matrices(factor)
            matrices = [taken(first, region.rows, 0), *others]
            # A LoRA of a plain model has no columns for an inpainting model's further channels.
            if missing := max(0, region.columns[-1].stop - matrices[-1].shape[1]):
                matrices[-1] = torch.nn.functional.pad(matrices[-1], (0, missing))
            matrices[-1] = taken(matrices[-1], region.columns, 1)
            factors.append([place(matrix) for matrix in matrices])
        return Delta(factors, scale)

    def scale(self, update: Update) -> float:
        return self._scales[update.name]

    def _matrices(self, factor: Factor) -> list[torch.Tensor]:
        left = self.tensor(factor.left).flatten(1)
        if factor.right is None:
            return [left]
        right = self.tensor(factor.right).flatten(1)
        if factor.core:
            core = self.tensor(factor.core).float()
            right = torch.einsum("ijhw,jc->ichw", core, right.float()).flatten(1)
        return [left.T if factor.left_transposed else left, right]

    def _whole(self, factor: Factor) -> torch.Tensor:
        first, *others = self._matrices(factor)
        return first.float() @ others[0].float() if others else first
