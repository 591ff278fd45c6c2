"""What several commands do alike."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from shardstudio import pipelines, system
from shardstudio.cli.request_flags import request_values
from shardstudio.engine.fleet import hosts
from shardstudio.engine.fleet.measurements import Measurements
from shardstudio.engine.fleet.processes import Workers
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.events import Notice
from shardstudio.planning import Host, named_host
from shardstudio.protocol import Baseline, Update
from shardstudio.requests.prompts.prompt_lists import read_prompts
from shardstudio.requests.tasks import Values
from shardstudio.settings import Settings


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def say_note(text: str) -> None:
    say(f"note: {text}")


def say_notice(update: Update) -> None:
    if isinstance(update, Notice):
        say_note(update.text)


def assumed_gpus(options: Namespace) -> Host | None:
    if options.assume_link and not options.assume_gpus:
        raise BadInput("--assume-link needs cards to link. Add --assume-gpus, such as 2x3090.")
    if not options.assume_gpus:
        return None
    return named_host(options.assume_gpus, options.assume_link, system.name())


def find_gpus(settings: Settings) -> tuple[Settings, Host]:
    found, host = hosts.detect(settings)
    if host.fault:
        say(f"warning: {host.fault}")
        say("Until then, two virtual GPUs are used, and the toy demo models by default.")
    elif found.virtual_gpus and not settings.virtual_gpus:
        say("No GPU was found, so two virtual ones are used, and the demo models by default.")
    return found, host


def measurements_of(host: Host, settings: Settings) -> Measurements:
    measurements = Measurements(host, settings.hang_seconds)
    if measurements.are_missing(settings.hardware):
        say("Measuring the GPUs")
        measurements.measure(settings.hardware, say_notice)
    return measurements


@contextlib.contextmanager
def stock_worker(setup: Baseline, settings: Settings) -> Iterator[Workers]:
    """A process in which stock diffusers is loaded, to compare with."""
    group = Workers([setup], settings.hang_seconds, virtual=setup.host.backend == "vgpu")
    with contextlib.closing(group):
        group.started()
        yield group


def values_of(options: Namespace, note: Callable[[str], None] = say_note) -> dict[str, Any]:
    """The request's fields that the flags give."""
    values = request_values(options)
    if options.prompts:
        values["prompts"] = read_prompts(options.prompts, note)
    return values


def announce_variant(task: str, values: Values, typed: str | None, settings: Settings) -> None:
    """Says which variant a single file is taken as, and keeps the user's correction.

    ``typed`` is the value of --variant. One that only a repeated picture gives is not kept.
    """
    if not values.get("model"):  # the defaults are no single files
        return
    resolver, kinds = Resolver(settings), pipelines.kinds_of(task)
    if typed and (assumption := resolver.assumption(task, values, owner=True)):
        assumption.correct(typed)
    if assumption := resolver.assumption(task, values, owner=True):
        assumption.check(kinds)
        remedy = "" if assumption.is_confirmed else f" {assumption.remedy}"
        say_note(assumption.statement + remedy)
