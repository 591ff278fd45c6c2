"""The values of a LoRA file, and how strongly its trainer meant each update to act."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from app.checkpoints.headers import read_entries, read_metadata
from app.checkpoints.loras.keys import Factor, Update, peft_config
from app.errors import BadInput
from app.worker.loras.layers import Delta, KroneckerDelta, Region, taken
from app.worker.weights import MappedFile

Place = Callable[[torch.Tensor], torch.Tensor]  # copies a tensor to where it is kept


class LoraFile:
    def __init__(self, path: Path) -> None:
        self._entries, self._file = read_entries(path), MappedFile(path)
        self.shapes = {key: entry.shape for key, entry in self._entries.items()}
        self._settings = _peft_settings(path)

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
        if not update.rank:
            return 1.0
        if "alpha" in update.keys:
            return float(self.tensor(update.keys["alpha"]).flatten()[0]) / update.rank
        name = update.name.removeprefix("base_model.model.")
        component, _, path = name.partition(".")
        settings = self._settings.get(component) or self._settings.get("", {})
        if (alpha := settings.get("lora_alpha")) is None:
            return 1.0
        for end, own in (settings.get("alpha_pattern") or {}).items():
            if f".{path}".endswith(f".{end}") or name == end:
                alpha = own
        return alpha / (math.sqrt(update.rank) if settings.get("use_rslora") else update.rank)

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


def _peft_settings(path: Path) -> Mapping[str, dict[str, Any]]:
    """By component. diffusers keeps PEFT's settings in the file, and PEFT itself beside it."""
    try:
        if config := peft_config(path):
            return {"": dict(json.loads(config.read_bytes()))}
        settings: dict[str, dict[str, Any]] = {}
        for key, value in json.loads(
            read_metadata(path).get("lora_adapter_metadata", "{}")
        ).items():
            component, _, name = key.rpartition(".")
            settings.setdefault(component, {})[name] = value
    except (ValueError, TypeError, AttributeError):
        raise BadInput(
            f"The PEFT settings of LoRA {path.name} cannot be read, and they say how strong it is. "
            "Download it again."
        ) from None
    return settings
