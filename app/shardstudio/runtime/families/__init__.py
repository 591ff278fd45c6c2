"""The worker's half of each family in ``shardstudio.families``, in a module of the same name."""

import importlib
from typing import Any, Protocol, cast

import torch

from shardstudio.checkpoints import Stack
from shardstudio.families import Family
from shardstudio.requests.prepared import Prepared

Tensors = dict[str, torch.Tensor]


class WorkerFamily(Protocol):
    PIPELINE: str  # the diffusers class that encodes its prompts
    BLOCKS: tuple[str, ...]  # the classes that --compile compiles

    def adapt(
        self, stack: Stack, parts: dict[str, Any], home: torch.device | None
    ) -> dict[str, Any]:
        """The arguments of its pipelines' constructors, from the loaded parts.

        ``home`` is None for a stock pipeline, which is not routed.
        """

    def texts(self, stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
        """What must be encoded for a picture, by name."""

    def token_count(self, pipe: Any, text: str) -> int | None:
        """None if it reads a prompt of any length."""

    def encode(self, pipe: Any, stack: Stack, texts: dict[str, str | None]) -> Tensors:
        """The embedding arguments of its pipelines."""

    def vae_latents(self, pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        """A step's latents as the VAE would take them: (batch, channels, height, width)."""


def half_of(family: Family) -> WorkerFamily:
    return cast(WorkerFamily, importlib.import_module(family.worker))
