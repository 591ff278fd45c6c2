"""``generate``: each PNG's path goes to standard output, and progress to standard error."""

import contextlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from app import catalog, pipelines
from app.commands.shared import find_gpus, say, say_note, values_of
from app.engine import Engine, history
from app.engine.resolve import Resolver
from app.engine.wording import progress_text, timing_text
from app.errors import BadInput, StudioError
from app.events import Done, Event, Failed, Notice, Progress, Saved
from app.requests import Request, Values
from app.settings import ASSETS, Settings


def run(options: Namespace, settings: Settings) -> int:
    task, values = pipelines.request_type(options.task), values_of(options)
    task(**task.with_examples(values, _example))  # reports a slip before the GPUs are sought
    settings, host = find_gpus(settings)
    request = _demo_request(task, values, settings) if settings.demo else task(**values)
    if request.pictures > 1 and "prefer" not in settings.given:
        settings = replace(settings, hardware=replace(settings.hardware, prefer="throughput"))
    if any(path.is_file() for path in (options.out, *options.out.parents)):
        raise BadInput(f"--out {options.out} is a file, or inside one. Give a folder.")
    printer = _Printer(request.pictures)
    with contextlib.closing(Engine(settings, host, pictures=request.pictures)) as engine:
        job = engine.submit(request, folder=options.out, update=printer.show)
        if getattr(options, "save_control", False):
            for index, control in enumerate(getattr(job.resolved.inputs, "controls", ())):
                path = history.save(control.image, options.out, f"control-{index}", None)
                say(f"Control map: {path}")
        for event in job.events():
            printer.show(event)
    return 0


def _example(name: str) -> Path:
    return ASSETS / "examples" / name


def _demo_request(task: type[Request], values: Values, settings: Settings) -> Request:
    """The examples stand in for missing pictures. A demo model also gets its typical ones."""
    chosen = Resolver(settings).choose(task(**task.with_examples(values, _example)), owner=True)
    if (entry := catalog.find(chosen.selection.model)) and entry.demo:
        values = chosen.pipeline.typical(values, _example)
    return task(**task.with_examples(values, _example))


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
            say_note(event.text)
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
