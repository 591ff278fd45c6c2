"""Loads a strategy or a stock baseline on random weights, and times it. See docs/speed.md."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, cast

from PIL import Image

from shardstudio import pipelines
from shardstudio.checkpoints import Selection, Stack, synthetic
from shardstudio.cli.shared import say, stock_worker
from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.engine.fleet.processes import WorkerFailed, Workers
from shardstudio.errors import StudioError
from shardstudio.events import Memory
from shardstudio.pipelines.pipeline import no_map
from shardstudio.planning import Host, Workload, assumed, precision, report
from shardstudio.protocol import Baseline, BaselineName, Draw
from shardstudio.settings import Settings
from shardstudio.units import GIB

STEPS = 4
CORE_BYTES = 4 * GIB
BASELINES = ("one-device", "device-map", "cpu-offload")
Result = dict[str, Any]
SELECTIONS = {
    "flux": Selection("flux-dev", ("union-pro-2",)),
    "inpaint": Selection("sdxl-inpaint"),
}


@dataclass(frozen=True)
class Row:
    kind: str
    how: str  # a baseline or a strategy
    pictures: int = 1

    @property
    def name(self) -> str:
        ending = "-batch" if self.how == "stages" and self.pictures > 1 else ""
        return f"{self.kind}/{self.how}{ending}"


def time_rows(
    rows: list[Row], settings: Settings, host: Host, *, full_size: bool, runs: int
) -> list[Result]:
    """They are loaded together, and take turns. One that cannot run is marked "skipped"."""
    results: dict[Row, Result] = {row: {"name": row.name, "pictures": row.pictures} for row in rows}
    loaded: dict[Row, tuple[list[Workers], Draw]] = {}
    with contextlib.ExitStack() as cleanup:
        for row, result in results.items():
            say(f"Loading {row.name}")
            with _skipping(result):
                start = time.monotonic()
                groups, task = _load(row, result, settings, host, full_size, cleanup)
                result["load_seconds"] = time.monotonic() - start
                _batch(groups, task, len(groups))  # warms up
                loaded[row] = groups, task
        for run in range(runs if loaded else 0):
            say(f"Run {run + 1} of {runs}")
            for row, (groups, task) in loaded.items():
                if "skipped" not in results[row]:
                    with _skipping(results[row]):
                        denoising, whole = _batch(groups, task, row.pictures)
                        results[row].setdefault("seconds", []).append(denoising)
                        results[row].setdefault("whole_picture_seconds", []).append(whole)
        for row, (groups, _) in loaded.items():
            if "skipped" not in results[row]:
                results[row] |= _memory(groups)
                results[row]["median_seconds"] = statistics.median(results[row]["seconds"])
    return list(results.values())


@contextlib.contextmanager
def _skipping(result: Result) -> Iterator[None]:
    try:
        yield
    except StudioError as error:
        full = isinstance(error, WorkerFailed) and error.failure.kind == "memory"
        result["skipped"] = "It runs out of memory." if full else str(error)


def _memory(groups: list[Workers]) -> Result:
    cards: dict[int, Memory] = {}
    for found in (found for group in groups for found in group.reports if found):
        cards |= found.memory
    return {
        "peak_bytes": {card: memory.peak_bytes for card, memory in cards.items()},
        "reserved_peak_bytes": {card: memory.reserved_peak_bytes for card, memory in cards.items()},
        "allocator_retries": {card: memory.retries for card, memory in cards.items()},
    }


def _load(
    row: Row,
    result: Result,
    settings: Settings,
    host: Host,
    full_size: bool,
    cleanup: contextlib.ExitStack,
) -> tuple[list[Workers], Draw]:
    """Returns a group for each picture in flight. What is counted goes in ``result``."""
    selection = SELECTIONS[row.kind]
    stack = synthetic.full_size(selection) if full_size else synthetic.compute_bound(row.kind)
    if row.how in BASELINES:
        notes = []
        if row.how == "device-map":  # it fails with a ControlNet
            stack, notes = stack.without_controlnets(), ["no ControlNet"]
        if host.backend == "cpu" and row.how != "one-device":  # they need distinct devices
            host, notes = assumed([CORE_BYTES] * 2, "vgpu"), [*notes, "on virtual GPUs"]
        result["note"] = ", ".join(notes)
        if reason := precision.obstacle(stack, host, settings.hardware.dtype):
            raise StudioError(reason)
        dtypes = precision.choose(stack, host, settings.hardware.dtype)
        setup = Baseline(cast(BaselineName, row.how), stack, host, dtypes)
        return [cleanup.enter_context(stock_worker(setup, settings))], task_for(stack)
    hardware = replace(settings.hardware, strategy=row.how)
    work = Workload(stack.native_size, stack.native_size, STEPS, pictures=row.pictures)
    plan = profiles.planner(stack, work, host, hardware).plan()
    deployment = Deployment(selection, stack, host, hardware, plan)
    cleanup.callback(deployment.close)
    deployment.load(settings.hang_seconds)
    result["counted_flops_per_step"] = {gpu.index: int(gpu.flops) for gpu in plan.gpus}
    result["counted_bytes_per_link"] = report.link_bytes(plan)
    result["forecast_peak_bytes"] = {gpu.index: gpu.peak_bytes for gpu in plan.gpus}
    result["forecast_workspace_bytes"] = {gpu.index: gpu.workspace_bytes for gpu in plan.gpus}
    result["budget_bytes"] = {gpu.index: gpu.budget_bytes for gpu in plan.gpus}
    result["forecast_host_bytes"] = plan.host.total_bytes
    result["estimated_picture_seconds"] = plan.picture_seconds
    result["estimated_step_seconds"] = plan.step_seconds
    result["streamed_bytes_per_step"] = plan.host.step_cache_bytes
    result["notes"] = list(plan.notes)
    groups = (deployment.groups * plan.most_in_flight)[: row.pictures]
    return groups, replace(task_for(stack), tile_vae=plan.tile_vae)


def task_for(stack: Stack) -> Draw:
    """The first task that the model can do, with a control if it has a ControlNet."""
    pipeline = next(p for p in pipelines.PIPELINES if stack.kind in p.kinds)
    task, size = pipeline.request_type, (stack.native_size, stack.native_size)
    picture = Image.linear_gradient("L").resize(size)
    values: dict[str, Any] = {"size": size, "steps": STEPS, "guidance": 3.5}
    if stack.controlnets:
        values["controls"] = [{"scale": 0.7}]
    request = task(**task.with_examples(values, lambda _: picture))
    return Draw(pipeline.prepare(request, stack, no_map), "a red circle", 0)


def _batch(groups: list[Workers], task: Draw, pictures: int) -> tuple[float, float]:
    """Seconds a picture: from the first one's first step to the last one's last, and in all."""
    start = time.monotonic()
    seeds: Iterator[int] = iter(range(pictures))

    def work(group: Workers) -> list[float]:
        drawn = (group.run(replace(task, seed=seed)) or [] for seed in seeds)
        return [moment for answers in drawn for moment in answers[0].denoising_span]

    with ThreadPoolExecutor(len(groups)) as pool:
        moments = [moment for found in pool.map(work, groups) for moment in found]
    return (max(moments) - min(moments)) / pictures, (time.monotonic() - start) / pictures
