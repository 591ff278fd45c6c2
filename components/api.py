"""The named endpoints. docs/api.md describes them."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import gradio as gr

from app.engine import plans
from app.engine.wording import progress_text
from app.errors import BadInput
from app.events import Cancelled, Failed
from app.requests import Control, FluxRequest, InpaintRequest, Lora, Request
from app.settings import Hardware
from app.units import parse_size
from components.job_stream import JobView, follow
from components.studio import Studio, error, explained, is_owner, visitor_of

_FILES = ("image", "mask", "second_image")
_JSON = ("loras", "second_control", "outpaint")


def _shared(prompt: str, size: str | None, loras: Any, **same: Any) -> dict[str, Any]:
    if not isinstance(loras or {}, dict):
        raise BadInput('loras must map names to weights, as {"style.safetensors": 0.8}.')
    return {
        "prompts": (prompt or "",),
        "size": parse_size(size) if size else None,
        "loras": tuple(Lora(name, weight) for name, weight in (loras or {}).items()),
        **{name: None if value == "" else value for name, value in same.items()},
    }


def _path(file: str | None) -> Any:
    return Path(file) if file else None


def flux_controlnet(
    image: str,
    prompt: str = "",
    preprocess: str | None = None,
    controlnet: str | None = None,
    control_scale: float | None = None,
    control_start: float = 0.0,
    control_end: float | None = None,
    control_mode: int | None = None,
    canny_low: int = 100,
    canny_high: int = 200,
    second_image: str | None = None,
    second_control: dict | None = None,
    fit: str = "crop",
    model: str | None = None,
    vae: str | None = None,
    loras: dict | None = None,
    size: str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int | None = None,
    count: int = 1,
) -> Request:
    """Draw with Flux, steered by a picture. An argument left out takes its recommended value."""
    controls = [
        Control(
            image=_path(image),
            controlnet=controlnet or None,
            preprocess=cast(Any, preprocess or None),
            scale=control_scale,
            start=control_start,
            end=control_end,
            mode=control_mode,
            canny_low=canny_low,
            canny_high=canny_high,
        )
    ]
    if second_image or second_control:
        try:
            if not isinstance((second_control or {}).get("controlnet", ""), str):
                raise TypeError
            controls.append(Control(image=_path(second_image or image), **second_control or {}))
        except (TypeError, AttributeError):
            raise BadInput(
                "second_control takes controlnet, preprocess, scale, start, end, mode, canny_low "
                "and canny_high."
            ) from None
    shared = _shared(
        prompt,
        size,
        loras,
        model=model,
        vae=vae,
        steps=steps,
        guidance=guidance,
        seed=seed,
        count=count,
    )
    return FluxRequest(**shared, controls=tuple(controls), fit=cast(Any, fit))


def sdxl_inpaint(
    image: str,
    mask: str | None = None,
    prompt: str = "",
    negative_prompt: str = "",
    strength: float | None = None,
    sampler: str = "default",
    invert: bool = False,
    grow: int = 0,
    feather: int = 0,
    whole: bool = False,
    context: float = 0.25,
    outpaint: list | None = None,
    model: str | None = None,
    vae: str | None = None,
    loras: dict | None = None,
    size: str | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int | None = None,
    count: int = 1,
) -> Request:
    """Repaint where the mask is white. An argument left out takes its recommended value."""
    amounts: Any = outpaint or [0] * 4
    if not isinstance(amounts, list) or len(amounts) != 4:
        raise BadInput("outpaint must be four numbers of pixels: left, top, right and bottom.")
    return InpaintRequest(
        **_shared(
            prompt,
            size,
            loras,
            model=model,
            vae=vae,
            steps=steps,
            guidance=guidance,
            seed=seed,
            count=count,
        ),
        image=_path(image),
        mask=_path(mask),
        negative_prompt=negative_prompt or "",
        strength=strength,
        sampler=cast(Any, sampler),
        invert=invert,
        grow=grow,
        feather=feather,
        whole=whole,
        context=context,
        outpaint=amounts,  # type: ignore[arg-type]
    )


def _inputs(function: Callable[..., Any]) -> list[Any]:
    """A hidden component for each argument, from which Gradio documents the endpoint."""
    components = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "request":
            continue
        annotation = str(parameter.annotation)
        kind = (
            gr.Textbox
            if "str" in annotation
            else gr.Checkbox
            if "bool" in annotation
            else gr.Number
        )
        kind = gr.File if name in _FILES else gr.JSON if name in _JSON else kind
        default = None if parameter.default is parameter.empty else parameter.default
        components.append(kind(value=default, label=name, visible=False))
    return components


def _generation(studio: Studio, make_request: Callable[..., Request]) -> Callable[..., Any]:
    async def endpoint(request: gr.Request, *arguments: Any) -> AsyncIterator[tuple[Any, Any]]:
        view, progress = JobView(), gr.Progress()
        following = follow(
            studio,
            lambda: make_request(*arguments),
            visitor_of(request),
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

    # Gradio reads the arguments' names and defaults from the signature.
    first = inspect.Parameter(
        "request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=gr.Request
    )
    parameters = [first, *inspect.signature(make_request).parameters.values()]
    endpoint.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    endpoint.__doc__ = make_request.__doc__
    return endpoint


def add_endpoints(studio: Studio) -> None:
    engine = studio.engine

    def plan(
        request: gr.Request,
        pipeline: str = "flux",
        model: str | None = None,
        controlnet: str | None = None,
        size: str | None = None,
        assume_gpus: str | None = None,
    ) -> dict[str, Any]:
        """Whether a request fits, and its placement. Nothing is loaded."""
        with explained():
            values: dict[str, Any] = {"model": model or None, "size": size or None}
            if controlnet and pipeline == "flux":
                values["controls"] = [{"controlnet": controlnet}]
            subject = engine.subject(pipeline, values, is_owner(request), typical=True)
            host = plans.assumed_host(assume_gpus) if assume_gpus else None
            planner = engine.planner(subject, Hardware() if host else engine.hardware, host)
            return plans.as_json(planner, plans.outcome(planner))

    def gpus() -> list[dict[str, Any]]:
        """Each GPU's memory and readings now."""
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

    trigger = gr.Button(visible=False).click
    pictures, info = (
        gr.File(label="pictures", file_count="multiple", visible=False),
        gr.JSON(label="info", visible=False),
    )
    for make_request in (flux_controlnet, sdxl_inpaint):
        trigger(
            _generation(studio, make_request),
            _inputs(make_request),
            [pictures, info],
            api_name=make_request.__name__,
        )
    for function in (plan, gpus):
        trigger(function, _inputs(function), info, api_name=function.__name__)
