"""Completes a request: who may use which model, the limits, and then its pipeline's own steps."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from app import catalog, pipelines
from app.checkpoints import Selection, Stack, describe
from app.checkpoints.headers import Shapes
from app.checkpoints.kinds import lora_shapes
from app.checkpoints.library import Choice, Library
from app.checkpoints.lora_sizes import lora_sizes
from app.checkpoints.sources import local_path
from app.errors import BadInput
from app.imaging.control import Size
from app.pipelines.pipeline import MakeMap, Pipeline
from app.planning import Workload
from app.prepared import Prepared
from app.requests import MAX_SEED, Lora, Request
from app.settings import Settings

_MOST_LORAS = 8


@dataclass(frozen=True)
class Chosen:
    """A request whose models have been looked up."""

    request: Request
    selection: Selection
    stack: Stack
    pipeline: Pipeline[Any, Any]


@dataclass(frozen=True)
class Resolved(Chosen):
    """A request with nothing left open. It keeps the user's pictures as they are."""

    inputs: Prepared
    work: Workload
    notices: tuple[str, ...]


class Resolver:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.library = Library(settings)

    def choices(self, task_or_kind: str, owner: bool) -> list[Choice]:
        """A task's models, its default first; or the parts of a kind such as vae or lora."""
        if not (kinds := pipelines.kinds_of(task_or_kind)):
            return self.library.of_kind(task_or_kind, owner=owner)
        default = catalog.default(*kinds, demo=self.settings.demo).name
        return sorted(self.library.of_kind(*kinds, owner=owner), key=lambda c: c.name != default)

    def reference(self, name: str | None, task_or_kind: str, owner: bool) -> str:
        """A visitor's text is only looked up in a list; it never reaches the disk or the Hub."""
        listed = self.choices(task_or_kind, owner)
        if not name:
            kinds = pipelines.kinds_of(task_or_kind) or (task_or_kind,)
            default = catalog.default(*kinds, demo=self.settings.demo).name
            names = [choice.name for choice in listed]
            name = default if owner or default in names or not names else names[0]
        if owner:
            return self.library.reference(name)
        if choice := next((choice for choice in listed if choice.name == name), None):
            return choice.reference
        offered = ", ".join(choice.name for choice in listed) or "none"
        raise BadInput(f"That {task_or_kind} model is not offered here. On offer: {offered}.")

    def choose(self, request: Request, owner: bool) -> Chosen:
        """Reads the models' configuration, and no picture."""
        task = request.kind
        request = request.with_models(lambda name, kind: self.reference(name, kind or task, owner))
        assert request.model is not None
        selection = Selection(
            request.model, request.controlnets, request.vae, request.base, pipelines.kinds_of(task)
        )
        stack = describe(selection)
        return Chosen(request, selection, stack, pipelines.pipeline_for(task, stack))

    def resolve(self, request: Request, owner: bool, make_map: MakeMap) -> Resolved:
        chosen = self.choose(request, owner)
        stack, pipeline = chosen.stack, chosen.pipeline
        seed = secrets.randbelow(2**32) if request.seed is None else request.seed
        if seed + request.count - 1 > MAX_SEED:
            raise BadInput(f"seed plus count goes past {MAX_SEED}. Use a smaller seed.")
        loras = tuple(
            replace(lora, source=str(local_path(lora.source).absolute()))
            for lora in chosen.request.loras
        )
        request = pipeline.complete(replace(chosen.request, seed=seed, loras=loras), stack)
        if request.size:  # before any picture is brought to it
            self._check_size(request.size, stack)
        inputs = pipeline.prepare(request, stack, make_map)
        self._check_size(inputs.size, stack)
        shapes = [lora_shapes(Path(lora.source)) for lora in loras]
        work = replace(pipeline.workload(inputs, stack), loras=lora_sizes(shapes))
        notices = (*pipeline.notices(chosen.request, stack), *_lora_notices(loras, shapes, stack))
        return Resolved(request, chosen.selection, stack, pipeline, inputs, work, notices)

    def check_limits(self, request: Request) -> None:
        """For a job. A plan may look past them."""
        limits = self.settings.limits
        for what, value, most, flag in (
            ("steps", request.steps or 0, limits.max_steps, "steps"),
            ("count (times the prompts)", request.pictures, limits.max_count, "count"),
            ("prompt length", max(map(len, request.texts)), limits.max_prompt, "prompt"),
            ("the number of LoRAs", len(request.loras), _MOST_LORAS, ""),
        ):
            if value > most:
                remedy = f", or raise --max-{flag}" if flag else ""
                raise BadInput(f"{what} is {value}, over the limit of {most}. Use less{remedy}.")

    def _check_size(self, size: Size, stack: Stack) -> None:
        (width, height), multiple = size, stack.size_multiple
        if width * height > (most := self.settings.limits.max_pixels):
            raise BadInput(
                f"size {width}x{height} is over the limit of {most:,} pixels. Use a smaller size, "
                "or raise --max-pixels."
            )
        if width % multiple or height % multiple:
            near = "x".join(str(max(1, round(side / multiple)) * multiple) for side in size)
            raise BadInput(
                f"size {width}x{height}: each side must be a multiple of {multiple}. Try {near}."
            )


def _lora_notices(loras: Sequence[Lora], shapes: Sequence[Shapes], stack: Stack) -> Iterator[str]:
    for lora, own in zip(loras, shapes, strict=True):
        for encoder in lora_sizes([own]).keys() & set(stack.family.text_encoders_without_loras):
            yield (
                f"LoRA {Path(lora.source).name} has a part for {encoder}, which is left out. "
                f"In {stack.family.title}, that encoder takes no LoRA."
            )
