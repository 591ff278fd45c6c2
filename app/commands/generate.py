"""``generate``: each PNG's path goes to standard output, and progress to standard error."""

import contextlib
from argparse import Namespace
from dataclasses import replace
from typing import Any

from app.commands.shared import find_gpus, lora, say
from app.engine import Engine, history
from app.engine.wording import progress_text, timing_text
from app.errors import BadInput, StudioError
from app.events import Done, Event, Failed, Notice, Progress, Saved
from app.imaging.reading import read_picture
from app.prompt_lists import read_prompts
from app.requests import INPAINT_OPTIONS, SIDES, Control, FluxRequest, InpaintRequest, Request
from app.settings import ASSETS, Settings
from app.units import parse_size

_CONTROL_FLAGS = {
    "image": "image",
    "controlnet": "controlnet",
    "preprocess": "preprocess",
    "control_scale": "scale",
    "control_start": "start",
    "control_end": "end",
    "control_mode": "mode",
    "canny_low": "canny_low",
    "canny_high": "canny_high",
}


def run(options: Namespace, settings: Settings) -> int:
    request = _request(options)  # first, so that a slip is reported before the GPUs are sought
    settings, host = find_gpus(settings)
    if not (options.image or settings.demo):
        raise BadInput("--image is missing. Give the picture to work from.")
    if isinstance(request, InpaintRequest) and not (
        options.mask or any(request.outpaint) or settings.demo
    ):
        raise BadInput("--mask is missing. Give the area to repaint, or outpaint a side.")
    if request.pictures > 1 and "prefer" not in settings.given:
        settings = replace(settings, hardware=replace(settings.hardware, prefer="throughput"))
    if any(path.is_file() for path in (options.out, *options.out.parents)):
        raise BadInput(f"--out {options.out} is a file, or inside one. Give a folder.")
    printer = _Printer(request.pictures)
    with contextlib.closing(Engine(settings, host, pictures=request.pictures)) as engine:
        job = engine.submit(request, folder=options.out, update=printer.show)
        if isinstance(inputs := job.resolved.inputs, FluxRequest) and options.save_control:
            for index, control in enumerate(inputs.controls):
                image = read_picture(control.image).rgb
                say(f"Control map: {history.save(image, options.out, f'control-{index}', None)}")
        for event in job.events():
            printer.show(event)
    return 0


def _request(options: Namespace) -> Request:
    shared: dict[str, Any] = {
        name: getattr(options, name)
        for name in ("model", "base", "vae", "steps", "guidance", "seed", "count")
    }
    shared["prompts"] = read_prompts(options.prompts) if options.prompts else (options.prompt,)
    shared["loras"] = tuple(map(lora, options.lora))
    shared["size"] = parse_size(options.size) if options.size else None
    examples = ASSETS / "examples"
    if options.kind == "flux":
        return FluxRequest(
            **shared, controls=_controls(options, examples / "shapes.png"), fit=options.fit
        )
    outpaint: Any = tuple(getattr(options, f"outpaint_{side}") for side in SIDES)
    return InpaintRequest(
        **shared,
        **{name: getattr(options, name) for name in INPAINT_OPTIONS},
        image=options.image or examples / "scene.png",
        mask=options.mask or (None if any(outpaint) else examples / "scene-mask.png"),
        outpaint=outpaint,
    )


def _controls(options: Namespace, example: object) -> tuple[Control, ...]:
    """A flag that is given once holds for both controls."""
    given = {
        field: values
        for flag, field in _CONTROL_FLAGS.items()
        if (values := getattr(options, flag))
    }
    given.setdefault("image", [example])
    return tuple(
        Control(**{field: values[min(index, len(values) - 1)] for field, values in given.items()})
        for index in range(max(map(len, given.values())))
    )


class _Printer:
    def __init__(self, pictures: int) -> None:
        self._pictures = pictures
        self._last: object = None

    def show(self, event: Event) -> None:
        if isinstance(event, Failed):
            raise (BadInput if event.bad_input else StudioError)(event.message)
        if isinstance(event, Saved):
            print(event.path, flush=True)
        elif isinstance(event, Notice):
            say(f"note: {event.text}")
        elif isinstance(event, Done):
            say(timing_text(event))
        elif isinstance(event, Progress):
            # Every step, but only each tenth of a download or a load.
            mark = (
                event.done if event.picture is not None else 10 * event.done // (event.total or 1)
            )
            if (line := (event.stage, event.picture, mark, bool(event.total))) != self._last:
                self._last = line
                say(progress_text(event, self._pictures))
