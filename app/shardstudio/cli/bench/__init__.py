"""``bench``: the strategies beside stock diffusers, on random weights. See docs/speed.md."""

import json
import os
import platform
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import psutil

from shardstudio import __version__
from shardstudio.checkpoints import catalog
from shardstudio.cli.bench import simulated, timed_rows
from shardstudio.cli.bench.timed_rows import BASELINES, CORE_BYTES, Result, Row, time_rows
from shardstudio.cli.shared import measurements_of, say
from shardstudio.engine.fleet import hosts
from shardstudio.errors import BadInput
from shardstudio.planning import assumed, report
from shardstudio.settings import Settings
from shardstudio.units import GIB, transfer_text

_ROW_BYTES = 2 * GIB  # host memory for a loaded row, at most
ROWS = (
    *(Row("flux", name) for name in BASELINES),
    Row("flux", "stages"),
    Row("flux", "stages", 8),
    Row("flux", "replicas", 8),
    Row("flux", "tensor"),
    Row("flux", "sequence"),
    Row("inpaint", "one-device"),
    Row("inpaint", "guidance"),
)


def run(options: Namespace, settings: Settings) -> int:
    if options.assume_gpus is not None or options.assume_link:
        save({"version": __version__, **simulated.run(options, settings)}, options.out)
        return 0
    rows = _rows(options)
    found, host = hosts.detect(settings)
    if host.fault:
        say(f"warning: {host.fault}")
    if found.virtual_gpus and not settings.virtual_gpus:
        host = assumed([CORE_BYTES] * 2, "cpu")
        # Keep freed memory in large pages, as a GPU's allocator does, or paging would be timed too.
        os.environ.update(
            MALLOC_MMAP_THRESHOLD_=str(2**25),
            MALLOC_TRIM_THRESHOLD_=str(GIB),
            THP_MEM_ALLOC_ENABLE="1",
        )
    if options.full_size and host.backend != "cuda":
        raise BadInput("--full-size needs real GPUs. Leave it out to time a small model.")
    full_size = host.backend == "cuda" and not options.small
    host = measurements_of(host, settings).applied_to(host).selected(settings.hardware)
    where = {
        "cuda": "measured on GPUs",
        "cpu": "measured on the CPU, a core a device",
        "vgpu": "measured on the CPU, on virtual GPUs",
    }[host.backend]
    # On the CPU all rows stay loaded and take turns, so that a slow minute hits them alike.
    roomy = psutil.virtual_memory().available > len(rows) * _ROW_BYTES
    together = [rows] if host.backend == "cpu" and roomy else [[row] for row in rows]
    results = [
        result
        for group in together
        for result in time_rows(group, settings, host, full_size=full_size, runs=options.runs)
    ]
    _add_ratios(results)
    machine = [card.name for card in host.cards]
    if host.backend != "cuda":
        machine = [f"{platform.machine()}, {os.cpu_count()} cores"]
    print(
        f"Seconds of denoising a picture ({timed_rows.STEPS} steps), {where}: {', '.join(machine)}"
        f"\n\n{_table(results)}"
    )
    summary = {
        "version": __version__,
        "figures": where,
        "hardware": machine,
        "full_size": full_size,
        "steps": timed_rows.STEPS,
        "rows": results,
    }
    save(summary, options.out)
    return 0


def save(figures: Result, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures, indent=2))
    except OSError as error:
        raise BadInput(f"--out {path} cannot be written: {error.strerror}.") from None
    say(f"Saved {path}")


def _rows(options: Namespace) -> list[Row]:
    names = {row.name: row for row in ROWS if catalog.find(timed_rows.SELECTIONS[row.kind].model)}
    wanted = options.only.split(",") if options.only else list(names)
    if unknown := [name for name in wanted if name not in names]:
        raise BadInput(f"--only: '{unknown[0]}' is unknown. Use {', '.join(names)}.")
    if options.runs < 1:
        raise BadInput(f"runs is {options.runs}. Use 1 or more.")
    return [names[name] for name in wanted]


def _add_ratios(results: list[Result]) -> None:
    medians = {r["name"]: r["median_seconds"] for r in results if "median_seconds" in r}
    for result in results:
        for key, reference in (("over_one_device", "one-device"), ("over_stages", "stages")):
            base = medians.get(f"{result['name'].split('/')[0]}/{reference}")
            if base and result["name"] in medians:
                result[key] = base / medians[result["name"]]


def _table(results: list[Result]) -> str:
    timings = "row", "pictures", "median", "spread", "vs one device", "vs stages"
    rows: list[tuple[str, ...]] = [(*timings, "GFLOP a step by GPU", "bytes a step by link")]
    rows += [tuple(_cells(result)) for result in results if "skipped" not in result]
    remarks = {result["name"]: result.get("skipped") or result.get("note") for result in results}
    notes = [f"{name}: {text}" for name, text in remarks.items() if text]
    return "\n".join([report.table(rows), "", *notes, "FLOPs and bytes are counted, not measured."])


def _cells(result: Result) -> Iterator[str]:
    yield result["name"]
    yield str(result["pictures"])
    yield f"{result['median_seconds']:.3f}"
    yield f"{min(result['seconds']):.3f}-{max(result['seconds']):.3f}"
    for key in ("over_one_device", "over_stages"):
        yield f"{result[key]:.2f}x" if key in result else ""
    flops = result.get("counted_flops_per_step", {}).values()
    yield " ".join(f"{count / 1e9:.1f}" for count in flops)
    links = result.get("counted_bytes_per_link", {}).items()
    yield ", ".join(f"{link} {transfer_text(size_bytes)}" for link, size_bytes in links)
