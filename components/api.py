"""The named endpoints: one for each task, /plan and /gpus. docs/api.md describes them."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any

import gradio as gr
import pydantic

from app import pipelines
from app.engine import plans
from app.engine.wording import progress_text
from app.errors import BadInput
from app.events import Cancelled, Failed
from app.options import CONFIG, Options, Text
from app.planning import LINKS, Host, named_host
from app.requests import FluxRequest, Request
from app.settings import Hardware
from components.api_arguments import Argument, arguments_of, fields_of
from components.job_stream import JobView, follow
from components.preprocessing import intercept
from components.studio import Studio, error, explained, is_owner, visitor_of

# Callers may give arguments by position, so these keep their places. Newer ones follow them.
_SHARED_ORDER = ("model", "vae", "loras", "size", "steps", "guidance", "seed", "count")
_RELEASED_ORDER = {
    "flux_controlnet": (
        *("image", "prompt", "preprocess", "controlnet", "control_scale", "control_start"),
        *("control_end", "control_mode", "canny_low", "canny_high", "second_image"),
        *("second_control", "fit", *_SHARED_ORDER),
    ),
    "sdxl_inpaint": (
        *("image", "mask", "prompt", "negative_prompt", "strength", "sampler", "invert", "grow"),
        *("feather", "whole", "context", "outpaint", *_SHARED_ORDER, "base"),
    ),
}


@pydantic.dataclasses.dataclass(frozen=True, config=CONFIG)
class _PlanQuery(Options):
    pipeline: Text = FluxRequest.kind
    model: Text | None = None
    controlnet: Text | None = None
    size: Text | None = None
    assume_gpus: Text | None = None
    assume_link: Text | None = None


def add_endpoints(studio: Studio, blocks: Any) -> None:
    trigger = gr.Button(visible=False).click
    pictures = gr.File(label="pictures", file_count="multiple", visible=False)
    info = gr.JSON(label="info", visible=False)
    arguments_by_name: dict[str, list[Argument]] = {}

    def add(name: str, summary: str, handler: Any, arguments: list[Argument], outputs: Any) -> None:
        arguments_by_name[name] = arguments
        handler.__signature__ = _signature(arguments)
        inputs = [a.component(value=a.default, label=a.name, visible=False) for a in arguments]
        # Not preprocessed, since Gradio would turn a value of the wrong type into another.
        trigger(handler, inputs, outputs, api_name=name, api_description=summary, preprocess=False)

    for task in pipelines.tasks().values():
        arguments = arguments_of(task, _RELEASED_ORDER.get(task.endpoint, ()))
        handler = _generation(studio, task, arguments)
        add(task.endpoint, task.summary, handler, arguments, [pictures, info])

    def plan(caller: gr.Request, *values: Any) -> dict[str, Any]:
        with explained():
            query = _PlanQuery(**fields_of(_PlanQuery, _by_name(plan_arguments, values)))
            return _plan(studio, query, is_owner(caller))

    def gpus(caller: gr.Request) -> list[dict[str, Any]]:
        return _gpus(studio)

    plan_arguments = arguments_of(_PlanQuery)
    add("plan", "Whether a request fits, and where. Nothing is loaded.", plan, plan_arguments, info)
    add("gpus", "Each GPU's memory and readings now.", gpus, [], info)
    intercept(blocks, lambda f, values, _: _screened(arguments_by_name.get(f.api_name, []), values))


def _signature(arguments: list[Argument]) -> inspect.Signature:
    """Gradio reads the arguments' names from it, and which of them may be left out."""
    kind, no_default = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    parameters = [
        inspect.Parameter(a.name, kind, default=no_default if a.required else a.default)
        for a in arguments
    ]
    return inspect.Signature(
        [inspect.Parameter("caller", kind, annotation=gr.Request), *parameters]
    )


def _screened(arguments: list[Argument], values: list[Any]) -> list[Any]:
    with explained():
        for argument, value in zip(arguments, values, strict=False):
            argument.check_upload(value)
    # A list that was written for an earlier release lacks the newer arguments.
    return [*values, *(argument.default for argument in arguments[len(values) :])]


def _by_name(arguments: list[Argument], values: tuple[Any, ...]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(arguments, values, strict=True)}


def _generation(
    studio: Studio, task: type[Request], arguments: list[Argument]
) -> Callable[..., Any]:
    async def endpoint(caller: gr.Request, *values: Any) -> AsyncIterator[tuple[Any, Any]]:
        view, progress = JobView(), gr.Progress()
        following = follow(
            studio,
            lambda: task(**fields_of(task, _by_name(arguments, values))),
            visitor_of(caller),
            view,
            previews=False,
            outlives_caller=False,
        )
        async with contextlib.aclosing(following):
            async for _ in following:
                if isinstance(view.ending, (Failed, Cancelled)):
                    raise error(getattr(view.ending, "message", "The job was cancelled."))
                text = "Done" if view.ending else progress_text(view.progress)
                progress(
                    (getattr(view.progress, "done", 0), getattr(view.progress, "total", 0) or None),
                    desc=text,
                )
                ordered = sorted(
                    zip(view.saved, view.files, strict=True), key=lambda pair: pair[0].picture
                )
                info = {
                    "status": text,
                    "seeds": [saved.seed for saved, _ in ordered],
                    "notices": list(view.notices),
                }
                yield [file for _, file in ordered] if view.ending else None, info

    return endpoint


def _plan(studio: Studio, query: _PlanQuery, owner: bool) -> dict[str, Any]:
    engine = studio.engine
    values: dict[str, Any] = {"model": query.model, "size": query.size}
    if query.controlnet and "controls" in pipelines.request_type(query.pipeline).options():
        values["controls"] = [{"controlnet": query.controlnet}]
    subject = engine.subject(query.pipeline, values, owner, typical=True)
    host = _assumed_gpus(query)
    planner = engine.planner(subject, Hardware() if host else engine.hardware, host)
    return plans.as_json(planner, plans.outcome(planner))


def _assumed_gpus(query: _PlanQuery) -> Host | None:
    if query.assume_link and not query.assume_gpus:
        raise BadInput("assume_link needs cards to link. Give assume_gpus too, such as 2x3090.")
    if query.assume_link and query.assume_link not in LINKS:
        raise BadInput(f"assume_link: '{query.assume_link}' is unknown. Use {', '.join(LINKS)}.")
    try:
        return named_host(query.assume_gpus, query.assume_link) if query.assume_gpus else None
    except BadInput as cause:
        raise BadInput(f"assume_gpus: {cause}") from None


def _gpus(studio: Studio) -> list[dict[str, Any]]:
    return [
        {
            "index": gpu.card.index,
            "name": gpu.card.name,
            "total_bytes": gpu.card.total_bytes,
            "used_bytes": gpu.used_bytes,
            "weights_bytes": dict(gpu.component_bytes),
            "working_bytes": gpu.working_bytes + gpu.cached_bytes,
            "cached_bytes": gpu.cached_bytes,
            "other_bytes": gpu.other_bytes,
            **asdict(gpu.reading),
            "free_bytes": gpu.card.total_bytes - gpu.used_bytes,
        }
        for gpu in studio.watcher.status().gpus
    ]
