"""Keeps a loaded pipeline's LoRAs as a request wants them. The model's own weights never move."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from app.checkpoints import Stack
from app.checkpoints.kinds import lora_shapes
from app.checkpoints.lora_sizes import lora_sizes
from app.errors import BadInput
from app.requests import Lora
from app.worker.strategies.hooks import Divides


class Loras:
    def __init__(
        self, pipe: Any, stack: Stack, dtype: torch.dtype, division: Divides | None
    ) -> None:
        self._pipe, self._stack, self._dtype, self._division = pipe, stack, dtype, division
        self._denoiser = getattr(pipe, stack.denoiser)
        self._files: list[Path] = []
        self._weights: list[float] = []

    @property
    def state(self) -> tuple[object, ...]:
        return *self._files, *self._weights

    def apply(self, loras: Sequence[Lora]) -> None:
        """The engine runs no other picture in this process while the LoRAs change.

        The files are the engine's copies, so one path always has the same content.
        """
        files = [Path(lora.source) for lora in loras]
        weights, names = [lora.weight for lora in loras], [f"lora{i}" for i in range(len(loras))]
        if files != self._files:
            self._files, self._weights = [], []
            try:
                self._load(files, names)
            except Exception:
                self._load([], [])
                raise
            self._files = files
        if weights != self._weights:
            self._pipe.set_adapters(names, weights)
            self._weights = weights

    def _load(self, paths: list[Path], names: list[str]) -> None:
        self._pipe.unload_lora_weights()
        with self._whole_layers():
            for path, name in zip(paths, names, strict=True):
                self._load_one(path, name)
        if self._division:
            self._division.shard_loras()
            self._division.connect()

    def _load_one(self, path: Path, name: str) -> None:
        channels = self._denoiser.config.in_channels
        mismatch = BadInput(
            f"LoRA {path.name} was made for another model. Choose one for "
            f"{self._stack.family.title}, and for a model of this size."
        )
        try:
            self._pipe.load_lora_weights(
                str(path.parent), weight_name=path.name, adapter_name=name, local_files_only=True
            )
        except Exception as error:
            raise mismatch from error
        if self._denoiser.config.in_channels != channels:
            # Not a BadInput: the model has been rebuilt, so this worker must end.
            raise RuntimeError(f"{path.name} is a Flux Control LoRA, which is not supported.")
        # Two families have a CLIP, so that part of the other one's LoRA does load.
        takers = [part for part, names in self._pipe.get_list_adapters().items() if name in names]
        for_denoiser = lora_sizes([lora_shapes(path)]).keys() - set(self._stack.text_encoders)
        if not takers or (for_denoiser and self._stack.denoiser not in takers):
            raise mismatch

    @contextlib.contextmanager
    def _whole_layers(self) -> Iterator[None]:
        """peft copies a layer's shape and precision, so show it those of a whole, wide one."""
        swapped = []
        for layer in self._denoiser.modules():
            if not isinstance(layer, (nn.Linear, nn.Conv2d)):
                continue
            weight = layer.weight
            shape = (
                (layer.out_features, layer.in_features)
                if isinstance(layer, nn.Linear)
                else weight.shape
            )
            if weight.shape != shape or weight.dtype != self._dtype:
                stand_in = torch.zeros((), device=weight.device, dtype=self._dtype).expand(shape)
                layer.weight = nn.Parameter(stand_in, requires_grad=False)
                swapped.append((layer, weight))
        try:
            yield
        finally:
            for layer, weight in swapped:
                layer.weight = weight
