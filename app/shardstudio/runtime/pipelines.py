"""diffusers' pipelines, and their call for a picture."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime import schedulers
from shardstudio.runtime.families import runtime_of


class Call(NamedTuple):
    """What the function that ``Pipeline.call`` names makes of a stack and the prepared inputs."""

    pipeline_class: type
    arguments: dict[str, Any]  # beside the prompt, the size, the steps and the seed
    other_parts: tuple[tuple[str, str], ...] = ()  # each component, with the part to put there


def call_of(stack: Stack, inputs: Prepared) -> Call:
    return pkgutil.resolve_name(inputs.call)(stack, inputs)


class Pipes:
    """diffusers' pipelines over one set of loaded parts, each made when it is first needed."""

    def __init__(
        self,
        stack: Stack,
        parts: dict[str, Any],
        place: Callable[[Any], object],
        *,
        is_stock: bool = False,
    ) -> None:
        """``place`` routes or offloads a new pipeline."""
        self._family = runtime_of(stack.family)
        self._stack, self._place = stack, place
        self.parts = {**self._family.adapt(stack, parts, is_stock), **stack.options}
        self._made: dict[object, Any] = {}

    @property
    def basic(self) -> Any:
        """For what is the same in every job, such as the VAE."""
        return self._of_class(getattr(diffusers, self._family.basic_pipeline))

    def drawing(self, inputs: Prepared) -> Any:
        call = call_of(self._stack, inputs)
        return self._of_class(call.pipeline_class, call.other_parts)

    def _of_class(self, cls: type, other_parts: tuple[tuple[str, str], ...] = ()) -> Any:
        if (cls, other_parts) not in self._made:
            parts = self.parts | {name: self.parts[other] for name, other in other_parts}
            taken = inspect.signature(cls).parameters
            pipe = cls(**{name: part for name, part in parts.items() if name in taken})
            pipe.set_progress_bar_config(disable=True)
            self._place(pipe)
            self._made[cls, other_parts] = pipe
        return self._made[cls, other_parts]


def call_arguments(pipe: Any, stack: Stack, inputs: Prepared, seed: int) -> dict[str, Any]:
    """All but the prompt's. ``pipe`` gets the sampler."""
    schedule = dict(inputs.schedule)
    if inputs.steps == 1 and pipe.scheduler.config.get("shift_terminal"):
        schedule["shift_terminal"] = None  # stretching a single step to it divides by zero
    if schedule:
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **schedule)
    if inputs.sampler != "default":
        pipe.scheduler = schedulers.replacement(inputs.sampler, pipe.scheduler)
    return {
        "width": inputs.size[0],
        "height": inputs.size[1],
        "num_inference_steps": inputs.steps,
        "generator": torch.Generator().manual_seed(seed),  # on the CPU, whatever the placement
        **call_of(stack, inputs).arguments,
    }


def on_loop_start(pipe: Any, callback: Callable[[], object]) -> None:
    """A pipeline's only sign that its denoising loop begins is that it makes its progress bar."""

    def progress_bar(**options: Any) -> Any:
        callback()
        return type(pipe).progress_bar(pipe, **options)

    pipe.progress_bar = progress_bar
