"""Completes a request: who may use which model, the limits, and then its pipeline's own steps."""

import functools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardstudio import pipelines
from shardstudio.checkpoints import Selection, Stack, catalog, describe
from shardstudio.checkpoints.files.assumptions import Assumption
from shardstudio.checkpoints.files.scanning import SUFFIXES
from shardstudio.checkpoints.hub import hub_loras, small_models
from shardstudio.checkpoints.hub.sources import local_path
from shardstudio.checkpoints.library import Choice, Library, found_parts
from shardstudio.checkpoints.loras.sizes import LoraSizes
from shardstudio.checkpoints.resolve import PARTS, assumption_of, kind_of_model
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.engine.intake.loras import (
    RequestLoras,
    check_lora_count,
    loras_of,
    sizes_of_copies,
)
from shardstudio.errors import BadInput
from shardstudio.families import family_of
from shardstudio.imaging.control.maps import Size
from shardstudio.pipelines.pipeline import UPSCALE, MakeMap, Pipeline
from shardstudio.planning import Workload
from shardstudio.requests.batches import Batch
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.prompts import emphasis
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.rendering import MAP_MODELS
from shardstudio.requests.tasks import MAX_SEED, Lora, Request, Values
from shardstudio.settings import Settings

_MOST_LISTED = 20
_WORDS = {"controlnet": "ControlNet", "lora": "LoRA", "upscaler": "upscaler"}
Prepare = Callable[[Pipeline[Any, Any], Request, Stack], Prepared]


@dataclass(frozen=True)
class Chosen:
    """A request whose models have been looked up."""

    request: Request
    selection: Selection
    stack: Stack
    pipeline: Pipeline[Any, Any]
    found: Mapping[str, str]  # by component, the names of the files that complete its model


@dataclass(frozen=True)
class Resolved(Chosen):
    """A request with nothing left open. It keeps the user's pictures as they are."""

    inputs: Prepared
    work: Workload
    loras: RequestLoras
    notices: tuple[str, ...]

    @property
    def map_kinds(self) -> frozenset[str]:
        """Of the small models that its control maps need."""
        controls = getattr(self.request, "controls", ()) if self.work.tiles else ()
        maps = (control.preprocess for control in controls if control.is_on)
        return frozenset(kind for name in maps for kind in MAP_MODELS.get(name, ()))


class Resolver:
    def __init__(self, settings: Settings, *, virtual: bool = False) -> None:
        """On ``virtual`` GPUs, its helper processes start as their workers do."""
        self.settings = settings
        self._layouts = Layouts(virtual or bool(settings.virtual_gpus))
        self.library = Library(settings)

    def choices(self, task_or_kind: str, owner: bool) -> list[Choice]:
        """A task's models, its default first; or the parts of a kind such as vae or lora."""
        if not (kinds := pipelines.kinds_of(task_or_kind)):
            return self.library.of_kind(task_or_kind, owner=owner)
        default = catalog.default(*kinds, demo=self.settings.demo).name
        return sorted(self.library.of_kind(*kinds, owner=owner), key=lambda c: c.name != default)

    def reference(
        self, name: str | None, task_or_kind: str, owner: bool, family: str | None = None
    ) -> str:
        """A visitor's text is only looked up in a list; it never reaches the disk or the Hub.

        Of two files with one name, that for ``family`` is meant.
        """
        listed = self.choices(task_or_kind, owner)
        kinds = pipelines.kinds_of(task_or_kind) or (task_or_kind,)
        name = name or self.default(task_or_kind, owner, family)
        if choice := next((choice for choice in listed if choice.name == name), None):
            return choice.reference
        if owner and (reference := self.library.reference(name)) != name:
            return reference
        is_file_name = task_or_kind in ("lora", "upscaler") or name.lower().endswith(SUFFIXES)
        is_path = owner and (os.path.lexists(path := local_path(name)) or path.is_absolute())
        if is_file_name and not is_path and (file := self._file(name, kinds, family, owner)):
            return file.reference
        if owner:
            return name
        suited = [choice for choice in listed if choice.suits(family)]
        raise BadInput(_not_offered_text(task_or_kind, suited))

    def listed(self, name: str, task: str, owner: bool) -> Choice | None:
        """One of a task's choices: by its name, its Hub id in the catalog, or its file's name."""
        name = entry.name if (entry := catalog.find(name)) else name
        named = next((choice for choice in self.choices(task, owner) if choice.name == name), None)
        if named or entry:
            return named
        file = self._file(name, pipelines.kinds_of(task), None, owner)
        return file if file in self.choices(task, owner) else None

    def default(self, task_or_kind: str, owner: bool, family: str | None = None) -> str:
        kinds = pipelines.kinds_of(task_or_kind) or (task_or_kind,)
        default = catalog.default(*kinds, family=family, demo=self.settings.demo).name
        offered = [c.name for c in self.choices(task_or_kind, owner) if c.suits(family)]
        return default if owner or default in offered or not offered else offered[0]

    def with_default_model(self, command: str, values: Values, owner: bool) -> Values:
        """A request knows only its task, so a word such as sdxl must name its model."""
        if values.get("model") or command in pipelines.tasks():
            return values
        return {**values, "model": self.default(command, owner)}

    def _file(
        self, name: str, kinds: Sequence[str], family: str | None, owner: bool
    ) -> Choice | None:
        """As other tools name one: without the folder of its kind, or as it was in training."""
        self.library.refresh(owner)
        found = self.library.named(name, kinds, family, owner=owner)
        choice = found.choice or found.unsuited
        if not choice or not (choice.ends_with(name) or choice.alias == name):
            return None
        if found.rivals:
            raise BadInput(f"{name} could mean any of {found.candidates}. Give one of these names.")
        return choice

    def choose(
        self, request: Request, owner: bool, parts: Mapping[str, str] | None = None
    ) -> Chosen:
        """Reads the models' configuration, and no picture.

        ``parts`` are the files that were found for a job when it was accepted.
        """
        task, loras = request.kind, request.loras
        request = replace(request, loras=())  # which are looked up once the family is known
        request = request.with_models(functools.partial(self._look_up, request, owner))
        assert request.model is not None
        selection = Selection(
            request.model,
            request.controlnets,
            base=request.base,
            kinds=pipelines.kinds_of(task),
            variant=request.model_variant,
            **{name: getattr(request, name) for name in PARTS},
        )
        files = {name: Path(file) for name, file in (parts or {}).items()}
        if parts is None and self.settings.models_dir:
            files = found_parts(selection, self.library.lone_files, self.check_files)
        selection = selection.with_parts({name: str(file) for name, file in files.items()})
        found = {name: self.library.public_name(str(file)) for name, file in files.items()}
        stack = describe(selection)
        sources = (self.reference(lora.source, "lora", owner, stack.family.name) for lora in loras)
        loras = tuple(replace(lora, source=s) for lora, s in zip(loras, sources, strict=True))
        # A later correction of the file must not change a job that has been accepted.
        request = replace(request, loras=loras, model_variant=stack.variant)
        selection = replace(selection, variant=stack.variant)
        return Chosen(request, selection, stack, pipelines.pipeline_for(task, stack), found)

    def kind_of(self, model: str | None, task: str, owner: bool) -> str:
        return kind_of_model(self.reference(model, task, owner), pipelines.kinds_of(task))

    def _look_up(self, request: Request, owner: bool, name: str | None, kind: str | None) -> str:
        if kind != "controlnet":
            return self.reference(name, kind or request.kind, owner)
        family = family_of(self.kind_of(request.model, request.kind, owner))
        assert family is not None
        return self.reference(name, kind, owner, family.name)  # each has its own default

    def assumption(self, task: str, values: Values, owner: bool) -> Assumption | None:
        """For some fields of a request. It answers for a variant that cannot be used, too."""
        base = values.get("base")
        selection = Selection(
            self.reference(values.get("model"), task, owner),
            base=self.reference(base, task, owner) if base else None,
            kinds=pipelines.kinds_of(task),
            variant=values.get("model_variant"),
        )
        return assumption_of(selection)

    def map_model(self, kind: str, asked: str | None, owner: bool) -> str:
        """A visitor's text is only looked up."""
        usual = self.settings.map_models[kind]
        if asked is None or asked == self.library.public_name(usual):
            asked = usual
        elif not (owner or ((entry := catalog.find(asked)) and entry.kind == kind)):
            raise BadInput(
                f"The picture's {kind} model is not offered here. Use the server's settings."
            )
        if catalog.find(asked) or not (path := local_path(asked)).exists():
            return asked
        return str(path.absolute())  # the next start may be in another folder

    def resolve(
        self,
        request: Request,
        owner: bool,
        make_map: MakeMap,
        map_models: Mapping[str, str] | None = None,
    ) -> Resolved:
        """All steps at once, in this process. ``map_models`` are in place of the server's."""

        def prepare(pipeline: Pipeline[Any, Any], completed: Request, stack: Stack) -> Prepared:
            return pipeline.prepare(completed, stack, make_map)

        chosen = self.seeded(self.choose(request, owner))
        resolved = self.complete(chosen, self.loras(chosen, owner), prepare)
        self.check_size(resolved.inputs.size, resolved.stack)
        to_fetch = {"a LoRA": sum(map(hub_loras.missing_bytes, resolved.loras.on_the_hub))}
        for kind in sorted(resolved.map_kinds):
            model = self.map_model(kind, (map_models or {}).get(kind), owner)
            to_fetch[model] = small_models.missing_bytes(model, kind)
        return replace(resolved, work=replace(resolved.work, download_bytes=to_fetch))

    def seeded(self, chosen: Chosen) -> Chosen:
        request = chosen.request
        seed = secrets.randbelow(2**32) if request.seed is None else request.seed
        if seed + request.count - 1 > MAX_SEED:
            raise BadInput(f"Seed plus Count goes past {MAX_SEED}. Use a smaller seed.")
        return replace(chosen, request=replace(request, seed=seed))

    def loras(self, chosen: Chosen, owner: bool) -> RequestLoras:
        family = chosen.stack.family.name
        if any(split_tags(prompt)[1] for prompt in chosen.request.prompts):
            self.library.refresh(owner)
        named = functools.partial(self.library.named, kinds=["lora"], family=family, owner=owner)
        return loras_of(chosen.request, chosen.stack, self._layouts, named)

    def unusable_tags(self, prompt: str, family: str | None, owner: bool) -> list[str]:
        """The names in a prompt's tags that mean no single LoRA for this family."""

        def is_usable(name: str) -> bool:
            found = self.library.named(name, ["lora"], family, owner=owner)
            return found.choice is not None and not found.is_guess and found.choice.suits(family)

        names = list(dict.fromkeys(tag.name for tag in split_tags(prompt)[1]))
        if names:
            self.library.refresh(owner)
        return [name for name in names[:_MOST_LISTED] if not is_usable(name)]

    def lora_sizes(
        self, chosen: Chosen, by_prompt: Iterable[Iterable[Lora]], copies: Mapping[str, Path]
    ) -> LoraSizes:
        return sizes_of_copies(by_prompt, copies, chosen.stack, self._layouts)

    def complete(self, chosen: Chosen, loras: RequestLoras, prepare: Prepare) -> Resolved:
        """An automatic size is not checked, as the pictures may be stand-ins."""
        stack, pipeline = chosen.stack, chosen.pipeline
        # The inputs are those of the first prompt. A job changes the LoRAs for the others.
        typed = replace(chosen.request, prompts=loras.prompts, loras=loras.by_prompt[0])
        request = pipeline.complete(typed, stack)
        if request.size:  # before any picture is brought to it
            self.check_size(request.size, stack)
        inputs = prepare(pipeline, request, stack)
        work = replace(pipeline.workload(inputs, stack), loras=loras.sizes)
        notices = (
            *self._found_notices(chosen),
            *self.check_files(stack),
            *pipeline.notices(typed, stack),
            *inputs.notices,
            *loras.notices,
            *emphasis.notices(request.texts, inputs.emphasis, "emphasis" in pipeline.options),
        )
        return Resolved(
            request, chosen.selection, stack, pipeline, chosen.found, inputs, work, loras, notices
        )

    def check_files(self, stack: Stack) -> list[str]:
        """Raises ModelError if a file that is here would not load. Returns notices."""
        return list(self._layouts.check(stack))

    def _found_notices(self, chosen: Chosen) -> Iterator[str]:
        listed = (f"{name} as its {PARTS[part]}" for part, name in chosen.found.items())
        if chosen.found:
            yield f"From the models folder, the model gets {', '.join(listed)}."

    def check_limits(self, batch: Batch, owner: bool) -> None:
        """For a job. A plan may look past them."""
        limits, request = self.settings.limits, batch.request
        if (steps := request.steps or 0) > limits.max_steps:
            raise _over(f"Steps is {steps}", limits.max_steps, "Use fewer", "--max-steps")
        most, flag = self.settings.count_limit(owner)
        if batch.pictures > most:
            others = "prompts, files or swept values" if batch.variants > 1 else "prompts"
            remedy = f"Lower Count, use fewer {others}"
            raise _over(f"The job has {batch.pictures} pictures", most, remedy, flag)
        self.check_prompts(request)
        check_lora_count(len(request.loras))

    def check_prompts(self, request: Request) -> None:
        if (length := max(map(len, request.texts))) > (most := self.settings.limits.max_prompt):
            raise _over(f"A prompt has {length} characters", most, "Shorten it", "--max-prompt")

    def check_tiles(self, count: int, owner: bool) -> None:
        """For a visitor, each counts as a picture."""
        most, flag = self.settings.count_limit(owner)
        if count > most and not owner:
            raise _over(f"The job has {count:,} tiles", most, "Upscale less at once", flag)

    def check_size(self, size: Size, stack: Stack) -> None:
        (width, height), multiple = size, stack.size_multiple
        if width * height > (most := self.settings.limits.max_pixels):
            what = f"Size {width}x{height} has {width * height:,} pixels"
            raise _over(what, most, f"Use a smaller size and then {UPSCALE}", "--max-pixels")
        if width % multiple or height % multiple:
            near = "x".join(str(max(1, round(side / multiple)) * multiple) for side in size)
            raise BadInput(
                f"Size is {width}x{height}, but each side must be a multiple of {multiple}. "
                f"Try {near}."
            )


def _over(what: str, most: int, remedy: str, flag: str) -> BadInput:
    return BadInput(f"{what}, over the limit of {most:,}. {remedy}, or start with a higher {flag}.")


def _not_offered_text(task_or_kind: str, listed: Sequence[Choice]) -> str:
    what = (PARTS | _WORDS).get(task_or_kind, "model")
    if not listed:
        return f"That {what} is not offered here, nor is any other. Ask the owner to offer one."
    names = ", ".join(choice.name for choice in listed[:_MOST_LISTED])
    more = " and more" if len(listed) > _MOST_LISTED else ""
    return f"That {what} is not offered here. Choose from {names}{more}."
