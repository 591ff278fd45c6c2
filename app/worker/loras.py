"""Keeps a loaded pipeline's LoRAs as a request wants them. The model's own weights never move."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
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

_LAYER_KEY = re.compile(r"(?P<layer>.+)\.(lora_(?P<half>[AB])\.weight|lokr_\w+)")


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
        mismatch = BadInput(
            f"LoRA {path.name} was made for another model. Choose one for "
            f"{self._stack.family.title}, and for a model of this size."
        )
        file = {"weight_name": path.name, "local_files_only": True}
        try:
            if self._stack.family.loads_part_of_a_wrong_lora:
                self._check_layers(self._pipe.lora_state_dict(str(path.parent), **file), path)
            self._pipe.load_lora_weights(str(path.parent), adapter_name=name, **file)
        except BadInput:
            raise
        except Exception as error:
            raise mismatch from error
        # Two families have a CLIP, so that part of the other one's LoRA does load.
        takers = [part for part, names in self._pipe.get_list_adapters().items() if name in names]
        for_denoiser = lora_sizes([lora_shapes(path)]).keys() - set(self._stack.text_encoders)
        if not takers or (for_denoiser and self._stack.denoiser not in takers):
            raise mismatch

    def _check_layers(self, converted: Mapping[str, torch.Tensor], path: Path) -> None:
        """diffusers would skip a layer that the model lacks, and rebuild one that is too narrow."""
        layers = dict(self._denoiser.named_modules(prefix=self._stack.denoiser))
        for key, weight in converted.items():
            if not (found := _LAYER_KEY.fullmatch(key)):
                continue
            layer = layers.get(found["layer"])
            if layer is None:
                # Only blocks count: a LoRA for dev suits schnell, which has no guidance embedding.
                if "transformer_blocks." in key:
                    raise ValueError(f"The model has no {found['layer']}.")
            elif found["half"] == "B" and weight.shape[0] != layer.out_features:
                raise ValueError(f"{key} has the shape {tuple(weight.shape)}.")
            elif found["half"] == "A" and weight.shape[1] > layer.in_features:
                if not found["layer"].endswith(".x_embedder"):
                    raise ValueError(f"{key} has the shape {tuple(weight.shape)}.")
                raise BadInput(
                    f"LoRA {path.name} was made for a model with more input channels. One for Flux "
                    "Fill needs a Fill model, and Flux Control LoRAs are not supported."
                )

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
