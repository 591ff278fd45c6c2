"""``bench --assume-gpus``: full-size Flux on virtual GPUs that keep time. See docs/speed.md."""

import contextlib
import functools
import statistics
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from shardstudio import system
from shardstudio.checkpoints import Stack, synthetic
from shardstudio.cli.bench.timed_rows import SELECTIONS, STEPS, Result, task_for
from shardstudio.cli.shared import assumed_gpus, say, stock_worker
from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.engine.fleet.processes import Workers
from shardstudio.errors import BadInput, DoesNotFit
from shardstudio.events import Drawn
from shardstudio.planning import Card, Host, Workload, named_host, precision, report
from shardstudio.planning.strategies import REPLICAS, STRATEGIES
from shardstudio.protocol import Baseline, Draw
from shardstudio.settings import Settings
from shardstudio.units import GIB

BATCH, USUAL_STEPS = 6, 28
_ROOMY_BYTES = 256 * GIB


@dataclass(frozen=True)
class Run:
    title: str
    host: Host
    strategy: str = "auto"
    pictures: int = 1


def _rig(cards: str, link: str, *, pictures: int = 1, host_gb: int | None = None) -> Run:
    title = f"{cards}, {link}" + (f", {host_gb} GB host" if host_gb else "")
    host = replace(named_host(cards, link, system.name()), memory_bytes=host_gb and host_gb * 10**9)
    return Run(title, host, pictures=pictures)


PUBLISHED = (
    _rig("2xa10", "pcie4"),
    _rig("2xa10", "pcie3"),
    _rig("3090", "pcie4"),
    _rig("2x3090", "pcie3"),
    _rig("4xl4", "pcie4"),
    _rig("2xt4", "pcie3", host_gb=30),
    _rig("2xa10", "pcie3", pictures=BATCH),
)


def run(options: Namespace, settings: Settings) -> Result:
    """Prints the table, and returns its figures."""
    if options.only:
        raise BadInput("--only is for timed rows. With --assume-gpus, use --strategy.")
    simulator = Simulator(synthetic.full_size(SELECTIONS["flux"]), settings)
    results = [simulator.result(each) for each in _runs(options, settings)]
    print(
        "FLUX.1-dev with Union-Pro-2.0 at 1024x1024, in seconds, simulated. Stock is diffusers "
        f"on the fastest card alone, with room for everything.\n\n{_table(results)}"
    )
    return {"figures": "simulated", "steps": STEPS, "rows": results}


def _runs(options: Namespace, settings: Settings) -> list[Run]:
    chosen = settings.hardware.strategy
    if (host := assumed_gpus(options)) is None:
        return [replace(each, strategy=chosen) for each in PUBLISHED]
    host = host.selected(settings.hardware)
    title = ", ".join(filter(None, (options.assume_gpus, options.assume_link)))
    if len(host.cards) == 1:
        return [Run(title, host, chosen)]
    others = [s.name for s in STRATEGIES.values() if chosen == "auto" and s is not REPLICAS]
    return [
        *(Run(title, host, name) for name in (chosen, *others)),
        Run(title, host, chosen, BATCH),
    ]


class Simulator:
    def __init__(self, stack: Stack, settings: Settings) -> None:
        self._stack, self._settings, self._task = stack, settings, task_for(stack)
        self._stock = functools.cache(self._draw_stock)

    def result(self, run: Run) -> Result:
        say(f"Simulating {run.title} with {run.strategy}")
        prefer = "throughput" if run.pictures > 1 else "latency"
        hardware = replace(self._settings.hardware, strategy=run.strategy, prefer=prefer)
        if hardware.compile or hardware.block_cache:
            raise BadInput("Neither compile nor block caching can be simulated. Switch them off.")
        side, steps = self._stack.native_size, STEPS if run.pictures > 1 else USUAL_STEPS
        work = Workload(side, side, steps, pictures=run.pictures)
        result: Result = {"rig": run.title, "asked": run.strategy, "pictures": run.pictures}
        try:
            plan = profiles.planner(self._stack, work, run.host, hardware).plan()
        except DoesNotFit as error:
            return result | {"skipped": str(error)}
        # The virtual cards have no reserve of their own, and must keep that of real ones.
        hardware = replace(hardware, reserve=run.host.reserve_bytes(hardware))
        deployment = Deployment(SELECTIONS["flux"], self._stack, _virtual(run.host), hardware, plan)
        with contextlib.closing(deployment):
            deployment.load(self._settings.hang_seconds)
            lanes = (deployment.groups * plan.most_in_flight)[: run.pictures]
            drawn = _draw(lanes, replace(self._task, tile_vae=plan.tile_vae), run.pictures)
        fastest = max(run.host.cards, key=lambda card: card.flops)
        stock = self._stock(replace(fastest, index=0), plan.dtypes[self._stack.denoiser])
        return result | {
            "strategy": plan.strategy,
            "estimated_step_seconds": plan.step_seconds if run.pictures == 1 else None,
            **_times(drawn),
            **{f"stock_{name}": seconds for name, seconds in _times([stock]).items()},
        }

    def _draw_stock(self, card: Card, dtype: str) -> Drawn:
        host = Host((replace(card, total_bytes=_ROOMY_BYTES),))
        dtypes = precision.choose(self._stack, host, dtype)
        setup = Baseline("one-device", self._stack, _virtual(host), dtypes)
        with stock_worker(setup, self._settings) as group:
            return _draw([group], self._task, 1)[0]


def _virtual(host: Host) -> Host:
    return replace(host, backend="vgpu", simulated=True)


def _draw(lanes: Sequence[Workers], task: Draw, pictures: int) -> list[Drawn]:
    """Dealt out in turn, since which lane is free first in real time means nothing here."""

    def work(lane: int) -> list[Drawn]:
        seeds = range(lane, pictures, len(lanes))
        return [(lanes[lane].run(replace(task, seed=seed)) or [])[0] for seed in seeds]

    with ThreadPoolExecutor(len(lanes)) as pool:
        return [drawn for found in pool.map(work, range(len(lanes))) for drawn in found]


def _times(drawn: Sequence[Drawn]) -> dict[str, float]:
    """A batch's step is its share of the time from the first step to the last."""
    whole = _length([each.whole_span for each in drawn]) / len(drawn)
    if len(drawn) > 1:
        step = _length([each.denoising_span for each in drawn]) / len(drawn) / STEPS
        return {"step_seconds": step, "picture_seconds": whole}
    step = statistics.median(drawn[0].step_seconds[1:])
    longer = whole + (USUAL_STEPS - STEPS) * step
    return {"step_seconds": step, "picture_seconds": whole, "usual_picture_seconds": longer}


def _length(spans: Sequence[tuple[float, float]]) -> float:
    return max(end for _, end in spans) - min(start for start, _ in spans)


def _table(results: Sequence[Result]) -> str:
    pictures = (f"picture of {steps} steps" for steps in (STEPS, USUAL_STEPS))
    rows = [("rig", "strategy", "step", "estimate", *pictures)]
    rows += [tuple(_cells(result)) for result in results if "skipped" not in result]
    skipped = [f"{r['asked']}: {r['skipped']}" for r in results if "skipped" in r]
    note = "Each time has its gain over stock. A picture includes a new prompt and the VAE."
    return "\n".join([report.table(rows), "", *skipped, note])


def _cells(result: Result) -> Iterator[str]:
    def with_gain(name: str, decimals: int) -> str:
        if name not in result:
            return ""
        return f"{result[name]:.{decimals}f} ({result[f'stock_{name}'] / result[name]:.2f}x)"

    yield result["rig"] + (f", batch of {result['pictures']}" if result["pictures"] > 1 else "")
    yield result["strategy"] + (" (auto)" if result["asked"] == "auto" else "")
    yield with_gain("step_seconds", 3)
    yield f"{result['estimated_step_seconds']:.3f}" if result["estimated_step_seconds"] else ""
    yield with_gain("picture_seconds", 1)
    yield with_gain("usual_picture_seconds", 1)
