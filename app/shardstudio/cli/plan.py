"""``plan``: whether a request fits, as a table or as JSON. Either answer exits 0."""

import json
from argparse import Namespace
from dataclasses import replace

from shardstudio import pipelines
from shardstudio.checkpoints import Stack, catalog
from shardstudio.checkpoints.hub.download import free_disk_bytes
from shardstudio.cli import shared
from shardstudio.engine import plans
from shardstudio.engine.fleet import profiles
from shardstudio.engine.intake import downloads
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.engine.wording import download_text
from shardstudio.errors import BadInput
from shardstudio.planning import Host, Plan, Planner, Workload, report
from shardstudio.planning.hardware.systems import on_system
from shardstudio.settings import Settings
from shardstudio.units import parse_bytes


def run(options: Namespace, settings: Settings) -> int:
    values = shared.values_of(options)
    task = pipelines.request_type(options.task)
    shared.announce_variant(task.kind, values, options.variant, settings)
    if (host := shared.assumed_gpus(options)) is None:
        settings, host = shared.find_gpus(settings)
    if options.assume_os:
        host = on_system(host, options.assume_os)
    if options.assume_ram is not None:
        host = replace(host, memory_bytes=_ram_bytes(options.assume_ram))
    subject = plans.subject(Resolver(settings), options.task, values, typical=True)
    for notice in filter(None, (subject.stack.family.terms, *subject.notices)):
        shared.say_note(notice)
    if subject.selection.base and not subject.stack.networks[subject.stack.denoiser].single_file:
        shared.say_note("--base has no effect, as only a single-file model takes one.")
    if not subject.work.tiles:
        print(json.dumps(plans.NO_PLAN, indent=2) if options.json else plans.NO_PLAN["reason"])
        return 0
    pictures = subject.request.pictures * subject.work.tiles
    if pictures > 1 and "prefer" not in settings.given:
        settings = replace(settings, hardware=replace(settings.hardware, prefer="throughput"))
    work = replace(subject.work, pictures=pictures)
    planner, outcome = _planned(subject.stack, work, host, settings)
    if options.json:
        print(json.dumps(plans.as_json(planner, outcome), indent=2))
        return 0
    print(report.as_text(planner, outcome, blocks=options.blocks), end="\n\n")
    download = downloads.download_for(subject, planner, catalog.CATALOG)
    if download and download.is_blocked:
        other = download.instead and f" --model {download.instead.name} needs no token."
        shared.say_note(download.text + (other or ""))
    print(download_text(plans.download_size(planner), free_disk_bytes()))
    return 0


def _ram_bytes(text: str) -> int:
    if not (size_bytes := parse_bytes(text)):
        raise BadInput("--assume-ram is 0. Give the host memory that is free, such as 24GiB.")
    return size_bytes


def _planned(
    stack: Stack, work: Workload, host: Host, settings: Settings
) -> tuple[Planner, Plan | str]:
    """With all that a job would have measured before it loads."""
    hardware, measurements = settings.hardware, shared.measurements_of(host, settings)
    while True:
        planner = profiles.planner(
            stack, work, measurements.applied_to(host, hardware.via_host), hardware
        )
        plan = plans.outcome(planner)
        if isinstance(plan, str) or not (cards := measurements.untimed_group(plan, hardware)):
            return planner, plan
        with measurements.self_test(plan.collective_groups, hardware, shared.say_notice):
            measurements.time_collectives(cards, hardware)
