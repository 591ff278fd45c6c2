"""The named endpoints: one for each task, and those for jobs, plans and GPUs.

docs/gradio-api.md describes them.
"""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Annotated, Any

import gradio as gr
import pydantic

from shardstudio import pipelines, system
from shardstudio.engine import plans
from shardstudio.errors import BadInput
from shardstudio.planning import LINKS, Host, named_host
from shardstudio.requests.batches import Batch
from shardstudio.requests.options import CONFIG, Number, Options, Switch, Text, Whole
from shardstudio.requests.output import Output
from shardstudio.requests.tasks import DrawRequest, is_no_controlnet
from shardstudio.settings import Hardware
from shardstudio_ui.api import jobs as api_jobs
from shardstudio_ui.api.arguments import Argument, arguments_of, fields_of
from shardstudio_ui.server.gradio_patches import intercept
from shardstudio_ui.studio import Studio, explained, is_owner, visitor_of

# Callers may give arguments by position, so these keep their places. Any others follow them.
_POSITIONS = {
    "flux_controlnet": """image prompt preprocess controlnet control_scale control_start control_end
        control_mode canny_low canny_high second_image second_control fit model vae loras size steps
        guidance seed count init_image strength base text_encoder text_encoder_2 wait variant""",
    "sdxl_inpaint": """image mask prompt negative_prompt strength sampler invert grow feather whole
        context outpaint model vae loras size steps guidance seed count base emphasis text_encoder
        text_encoder_2 wait remove match_colours variant""",
    "edit": """image second_image third_image prompt model base vae loras size steps guidance seed
        count text_encoder text_encoder_2 wait variant""",
}
_Word = Annotated[Text, pydantic.AfterValidator(str.lower)]


@pydantic.dataclasses.dataclass(frozen=True, config=CONFIG)
class _PlanQuery(Options):
    pipeline: _Word = DrawRequest.kind
    model: Text | None = None
    controlnet: Text | None = None
    size: Text | None = None
    assume_gpus: Text | None = None
    assume_link: _Word | None = None
    scale: Number | None = None


@pydantic.dataclasses.dataclass(frozen=True, config=CONFIG)
class _Waiting(Options):
    wait: Switch = True


@pydantic.dataclasses.dataclass(frozen=True, config=CONFIG)
class _JobId(Options):
    id: Text


@pydantic.dataclasses.dataclass(frozen=True, config=CONFIG)
class _JobQuery(_JobId):
    skip: Annotated[Whole, pydantic.Field(ge=0, le=10**9)] = 0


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

    for command, task in pipelines.commands().items():
        arguments = arguments_of(task, _POSITIONS.get(task.endpoint, "").split(), _Waiting, Output)
        handler = _generation(studio, command, arguments)
        name = task.endpoint if command == task.kind else command
        add(name, pipelines.summary_of(command), handler, arguments, [pictures, info])

    def plan(caller: gr.Request, *values: Any) -> dict[str, Any]:
        with explained():
            return _plan(studio, _query(_PlanQuery, values), is_owner(caller))

    def gpus(caller: gr.Request) -> list[dict[str, Any]]:
        return _gpus(studio)

    def jobs(caller: gr.Request) -> list[dict[str, Any]]:
        with explained():
            return api_jobs.all_jobs(studio, visitor_of(caller))

    def job(caller: gr.Request, *values: Any) -> tuple[list[str], dict[str, Any]]:
        with explained():
            query = _query(_JobQuery, values)
            return api_jobs.job_with_pictures(studio, query.id, query.skip, visitor_of(caller))

    def cancel_job(caller: gr.Request, *values: Any) -> dict[str, Any]:
        with explained():
            return api_jobs.cancel_job(studio, _query(_JobId, values).id, visitor_of(caller))

    plan_arguments = arguments_of(_PlanQuery)
    add("plan", "Whether a request fits, and where. Nothing is loaded.", plan, plan_arguments, info)
    add("gpus", "Each GPU's memory and readings now.", gpus, [], info)
    add("jobs", "Your jobs: the open ones, and then the latest that have ended.", jobs, [], info)
    add("job", "One job, and its pictures so far.", job, arguments_of(_JobQuery), [pictures, info])
    add("cancel_job", "Cancel one job.", cancel_job, arguments_of(_JobId), info)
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
    # A caller that gives a plain list knows nothing of the arguments that were added since.
    return [*values, *(argument.default for argument in arguments[len(values) :])]


def _by_name(arguments: list[Argument], values: tuple[Any, ...]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(arguments, values, strict=True)}


def _query(holder: type[Any], values: tuple[Any, ...]) -> Any:
    return holder(**fields_of(holder, _by_name(arguments_of(holder), values)))


def _generation(studio: Studio, command: str, arguments: list[Argument]) -> Callable[..., Any]:
    task, resolver = pipelines.request_type(command), studio.engine.resolver

    async def endpoint(caller: gr.Request, *values: Any) -> AsyncIterator[tuple[Any, Any]]:
        sent, visitor, progress = _by_name(arguments, values), visitor_of(caller), gr.Progress()
        with explained():
            fields = resolver.with_default_model(command, fields_of(task, sent), is_owner(caller))
            batch = Batch(task(**fields), output=Output(**fields_of(Output, sent)))
            if not _Waiting(**fields_of(_Waiting, sent)).wait:
                yield [], await api_jobs.start(studio, batch, visitor)
                return
            async with contextlib.aclosing(api_jobs.follow(studio, batch, visitor)) as following:
                async for call in following:
                    done, total = (getattr(call.progress, name, 0) for name in ("done", "total"))
                    progress((done, total or None), desc=call.info["status"])
                    yield call.files, call.info

    return endpoint


def _plan(studio: Studio, query: _PlanQuery, owner: bool) -> dict[str, Any]:
    engine = studio.engine
    values: dict[str, Any] = {"model": query.model, "size": query.size}
    if query.scale is not None:
        values["scale"] = query.scale
    if query.controlnet and "controls" in pipelines.request_type(query.pipeline).options():
        values["controls"] = [{"controlnet": query.controlnet}]
    elif query.controlnet and not is_no_controlnet(query.controlnet):
        raise BadInput(
            f"The {query.pipeline} pipeline takes no ControlNet. Leave controlnet out, or plan "
            f"for {DrawRequest.kind}."
        )
    subject = engine.subject(query.pipeline, values, owner)
    host = _assumed_gpus(query)
    planner = engine.planner(subject, Hardware() if host else engine.hardware, host)
    return plans.as_json(planner, plans.outcome(planner))


def _assumed_gpus(query: _PlanQuery) -> Host | None:
    if query.assume_link and not query.assume_gpus:
        raise BadInput("A link needs cards to join. Give assume_gpus too, such as 2x3090.")
    if query.assume_link and query.assume_link not in LINKS:
        raise BadInput(f"The link '{query.assume_link}' is unknown. Use {', '.join(LINKS)}.")
    try:
        cards = query.assume_gpus
        return named_host(cards, query.assume_link, system.name()) if cards else None
    except BadInput as cause:
        raise BadInput(f"In assume_gpus: {cause}") from None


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
