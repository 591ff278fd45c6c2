"""``generate``: each file's path goes to standard output, and progress to standard error."""

import contextlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from shardstudio import pipelines
from shardstudio.checkpoints import catalog
from shardstudio.cli.printer import Printer
from shardstudio.cli.repeating import rendering_from, sweeps_from, values_from
from shardstudio.cli.request_flags import output_of
from shardstudio.cli.shared import announce_variant, find_gpus, say_note, values_of
from shardstudio.engine import Engine, Job
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.engine.queue import saving
from shardstudio.errors import BadInput
from shardstudio.events import Saved
from shardstudio.requests.batches import Batch
from shardstudio.requests.batches.slots import slots_in
from shardstudio.requests.batches.sources import batch_of
from shardstudio.requests.tasks import Request, Values
from shardstudio.settings import ASSETS, Settings

_EXAMPLES = (ASSETS / "examples").resolve()


def run(options: Namespace, settings: Settings) -> int:
    task = pipelines.request_type(options.task)
    notes: list[str] = []  # kept back, as the first line says what the model is taken as
    sweeps = options.sweep
    try:
        values: Values = values_of(options, notes.append)
        if options.repeated:
            given = values
            values = values_from(options.repeated, options.task, given, settings, notes.append)
            sweeps = sweeps or sweeps_from(options.repeated, given)
        if options.task != task.kind:
            values = Resolver(settings).with_default_model(options.task, values, owner=True)
        announce_variant(task.kind, values, options.variant, settings)
    finally:
        for note in notes:
            say_note(note)
    if settings.demo and not options.repeated and _has_only_examples(task, values):
        values = _demo_values(task, values, settings)
    # A slip is reported before the GPUs are sought.
    batch = replace(batch_of(task, values, sweeps), output=output_of(options))
    settings, host = find_gpus(settings)
    if options.repeated:
        batch = replace(batch, rendering=rendering_from(options.repeated, settings))
    if batch.pictures > 1 and "prefer" not in settings.given:
        settings = replace(settings, hardware=replace(settings.hardware, prefer="throughput"))
    if any(path.is_file() for path in (options.out, *options.out.parents)):
        raise BadInput(f"--out {options.out} is a file, or inside one. Give a folder.")
    with (
        contextlib.closing(Engine(settings, host, pictures=batch.pictures)) as engine,
        contextlib.closing(Printer(batch.pictures)) as printer,
    ):
        job = engine.submit(
            batch, folder=options.out, skip_existing=options.skip_existing, update=printer.show
        )
        printer.count_as_made(job.skipped)
        if terms := job.needs.stack.family.terms:
            printer.say(f"note: {terms}")
        saves_maps = getattr(options, "save_control", False)
        if saves_maps and batch.variants == 1:
            _save_maps(engine, job, 0, printer)
        for event in job.events():
            printer.show(event)
            if saves_maps and isinstance(event, Saved) and _opens_a_variant(batch, event.picture):
                _save_maps(engine, job, event.picture, printer)
    return 0


def _example(name: str) -> Path:
    return _EXAMPLES / name


def _has_only_examples(task: type[Request], values: Values) -> bool:
    """An example's mask or outlines mean nothing beside the user's own picture."""
    pictures = (picture for _, picture in slots_in(task, values))
    return all(isinstance(p, Path) and p.resolve().parent == _EXAMPLES for p in pictures)


def _demo_values(task: type[Request], values: Values, settings: Settings) -> Values:
    """The examples stand in for missing pictures. A demo model also gets its typical ones."""
    chosen = Resolver(settings).choose(task(**task.with_examples(values, _example)), owner=True)
    if (entry := catalog.find(chosen.selection.model)) and entry.demo:
        values = chosen.pipeline.typical(values, _example)
    return task.with_examples(values, _example)


def _opens_a_variant(batch: Batch, picture: int) -> bool:
    return batch.variants > 1 and picture < batch.pictures and not picture % batch.request.pictures


def _save_maps(engine: Engine, job: Job, picture: int, printer: Printer) -> None:
    inputs = engine.preparer.resolve(job, job.batch.position(picture).variant).inputs
    ending = f"-of-{picture:03d}" if job.batch.variants > 1 else ""
    for index, control in enumerate(getattr(inputs, "controls", ())):
        path = saving.save_plain(control.image, job.folder, f"control-{index}{ending}")
        printer.say(f"Control map: {path}")
