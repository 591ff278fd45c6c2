"""The pipelines, and the tasks that they serve. docs/architecture.md says how to add one."""

from typing import Any

from shardstudio.checkpoints import Stack, catalog
from shardstudio.errors import BadInput
from shardstudio.families import FAMILIES, family_of
from shardstudio.pipelines.drawing import Drawing
from shardstudio.pipelines.pipeline import Pipeline
from shardstudio.pipelines.upscaling import Upscaling
from shardstudio.requests.tasks import Request

_OF_THE_FAMILIES = (own for family in FAMILIES for own in family.module("pipelines").PIPELINES)
# A task's first pipeline has its default model.
PIPELINES: list[Pipeline[Any, Any]] = sorted(_OF_THE_FAMILIES, key=lambda own: not own.is_default)
PIPELINES += [Upscaling(own) for own in PIPELINES if isinstance(own, Drawing)]


def register(pipeline: Pipeline[Any, Any]) -> None:
    """For a pipeline outside this package. Call it before the command line or the page is built."""
    task = pipeline.request_type.kind
    if tasks().get(task, pipeline.request_type) is not pipeline.request_type:
        raise ValueError(f"The task {task} already has another request class.")
    if taken := set(pipeline.kinds) & set(kinds_of(task)):
        raise ValueError(f"The task {task} already has a pipeline for {', '.join(sorted(taken))}.")
    PIPELINES.append(pipeline)


def tasks() -> dict[str, type[Request]]:
    return {pipeline.request_type.kind: pipeline.request_type for pipeline in PIPELINES}


def commands() -> dict[str, type[Request]]:
    """The words after `generate` and `plan`: the tasks, and the pipelines that have their own."""
    return tasks() | {own.command: own.request_type for own in PIPELINES if own.command}


def request_type(command: object) -> type[Request]:
    if not (isinstance(command, str) and command in commands()):
        raise BadInput(f"The pipeline must be one of {', '.join(commands())}.")
    return commands()[command]


def summary_of(command: str) -> str:
    default = catalog.default(*kinds_of(command))
    summary = request_type(command).summary
    if command not in tasks():
        own = next(own for own in PIPELINES if own.command == command)
        summary = summary if "controls" in own.options else "Draw from text."
    terms = family.terms if (family := family_of(default.kind)) else ""
    return f"{summary} The default model is {default.name}. {terms}".strip()


def kinds_of(command: str) -> tuple[str, ...]:
    """The kinds of model that can do a task, or those of the pipelines that a word names."""
    named = (own for own in PIPELINES if command in (own.request_type.kind, own.command))
    return tuple(kind for pipeline in named for kind in pipeline.kinds)


def pipeline_for(task: str, stack: Stack) -> Pipeline[Any, Any]:
    return next(p for p in PIPELINES if p.request_type.kind == task and stack.kind in p.kinds)
