"""The components of one pipeline, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from app.checkpoints.sources import Source


@dataclass(frozen=True)
class Part:
    """A network, a tokenizer or a scheduler."""

    class_name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    source: Source | None = None  # None for an architecture alone, which loads as random weights
    files: tuple[str, ...] = ()
    single_file: bool = False  # the tensors have their original names, not diffusers'
    catalog_entry: str | None = None  # where an architecture alone would get its files


@dataclass(frozen=True)
class Stack:
    kind: str
    networks: Mapping[str, Part]  # ControlNets are "controlnet" and "controlnet_2"
    helpers: Mapping[str, Part]
    native_size: int
    options: Mapping[str, Any] = field(default_factory=dict)  # for the pipeline's constructor

    @property
    def parts(self) -> tuple[Part, ...]:
        return *self.networks.values(), *self.helpers.values()

    @property
    def denoiser(self) -> str:
        return "unet" if "unet" in self.networks else "transformer"

    @property
    def controlnets(self) -> list[str]:
        return [name for name in self.networks if name.startswith("controlnet")]

    @property
    def vae_scale(self) -> int:
        return vae_scale(self.networks["vae"].config)

    @property
    def size_multiple(self) -> int:
        return self.vae_scale * 2 if self.denoiser == "transformer" else max(8, self.vae_scale)

    @property
    def text_tokens(self) -> int:
        if self.denoiser == "unet":
            return self.networks["text_encoder_2"].config.get("max_position_embeddings", 77)
        # schnell, which has no guidance embedding, was trained on half as many.
        trained = 512 if self.networks["transformer"].config.get("guidance_embeds") else 256
        return int(min(trained, self.helpers["tokenizer_2"].config.get("model_max_length", 512)))


def vae_scale(config: Mapping[str, Any]) -> int:
    levels = config.get("block_out_channels") or config.get("decoder_block_out_channels")
    return 2 ** (len(levels) - 1) if levels else 8
