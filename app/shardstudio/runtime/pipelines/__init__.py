"""The worker's half of each pipeline in ``shardstudio.pipelines``, in a module of the same name."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any, Protocol, cast

import diffusers
import torch

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime import families


class WorkerPipeline(Protocol):
    def pipeline_class(self, stack: Stack, inputs: Any) -> type:
        """The diffusers pipeline that draws these inputs."""

    def arguments(self, pipe: Any, inputs: Any) -> dict[str, Any]:
        """Its own arguments. ``pipe`` is this picture's copy, and may be changed."""


def half_of(inputs: Prepared) -> WorkerPipeline:
    return cast(WorkerPipeline, importlib.import_module(inputs.worker))


class Pipes:
    """diffusers' pipelines over one set of loaded parts, each made when it is first needed."""

    def __init__(
        self,
        stack: Stack,
        parts: dict[str, Any],
        home: torch.device | None,
        place: Callable[[Any], object],
    ) -> None:
        """``place`` routes or offloads a new pipeline."""
        self._family = families.half_of(stack.family)
        self._stack, self._place = stack, place
        self.parts = {**self._family.adapt(stack, parts, home), **stack.options}
        self._made: dict[type, Any] = {}

    @property
    def basic(self) -> Any:
        """For prompts, which are the same for all."""
        return self._of_class(getattr(diffusers, self._family.PIPELINE))

    def drawing(self, inputs: Prepared) -> Any:
        return self._of_class(half_of(inputs).pipeline_class(self._stack, inputs))

    def _of_class(self, cls: type) -> Any:
        if cls not in self._made:
            taken = inspect.signature(cls).parameters
            pipe = cls(**{name: part for name, part in self.parts.items() if name in taken})
            pipe.set_progress_bar_config(disable=True)
            self._place(pipe)
            self._made[cls] = pipe
        return self._made[cls]


def call_arguments(pipe: Any, inputs: Prepared, seed: int) -> dict[str, Any]:
    """All but the prompt's. ``pipe`` may be changed."""
    return {
        "width": inputs.size[0],
        "height": inputs.size[1],
        "num_inference_steps": inputs.steps,
        "guidance_scale": inputs.guidance,
        "generator": torch.Generator().manual_seed(seed),  # on the CPU, whatever the placement
        **half_of(inputs).arguments(pipe, inputs),
    }


def on_loop_start(pipe: Any, callback: Callable[[], object]) -> None:
    """A pipeline's only sign that its denoising loop begins is that it makes its progress bar."""

    def progress_bar(**options: Any) -> Any:
        callback()
        return type(pipe).progress_bar(pipe, **options)

    pipe.progress_bar = progress_bar
