"""``make gpu-check``: what only a real GPU can show, within ten minutes and without a download.

It exits 1 if a test or `doctor` fails, a model does not run, a forecast is too low, or prefetching
hides too little.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardstudio.planning import Host

Result = dict[str, Any]
ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 570
CAPS_GIB = (None, 24, 12)
LEAST_HIDDEN = 0.5
TESTS = ("-q", "-m", "cuda", "tests/cuda", "tests/routing")
_PACKAGES = {
    **{name: name for name in ("accelerate", "diffusers", "hypothesis", "peft", "platformdirs")},
    **{name: name for name in ("gguf", "psutil", "pytest", "torch", "transformers")},
    "comfy_kitchen": "comfy-kitchen",
    "cv2": "opencv-python-headless",
    "pillow_heif": "pillow-heif",
    "pynvml": "nvidia-ml-py",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", metavar="FILE", type=Path, default=Path("outputs/gpu-check.json"))
    parser.add_argument("--gpu", metavar="N", type=int, default=0, help="the card to check")
    parser.add_argument("--seconds", type=float, default=LIMIT_SECONDS, help="the time limit")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.seconds
    if missing := [
        name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)
    ]:
        print(f"error: {sys.executable} lacks {', '.join(missing)}.", file=sys.stderr)
        return 2
    return _check(options.gpu, options.out, deadline)


def _check(gpu: int, out: Path, deadline: float) -> int:
    # Imported late, so that all of the missing packages are named at once.
    from shardstudio.cli.bench import save
    from shardstudio.engine.fleet import hosts
    from shardstudio.engine.fleet.measurements import Measurements
    from shardstudio.settings import Settings

    found = hosts.probe(Settings())
    _, host = hosts.detect(Settings(), found=found)
    if host.backend != "cuda" or gpu not in (card.index for card in host.cards):
        print(f"error: {host.fault or f'There is no GPU {gpu}.'}", file=sys.stderr)
        return 2
    report: Result = {"hardware": host.cards[gpu].name, "torch": found.build.version, "rows": []}
    # Each has a share of the time, so that one which hangs leaves some for the rest.
    commands = {
        "doctor": (("app.py", "doctor", "--gpus", str(gpu)), None),
        "tests": (("-m", "pytest", *TESTS), with_only(gpu, os.environ)),
    }
    for name, (command, environment) in commands.items():
        report[name] = run_python(command, 0.4 * (deadline - time.monotonic()), environment)
    host = Measurements(host, 0).applied_to(host)  # as doctor left them
    for row in full_size_rows(host, gpu, deadline):
        report["rows"].append(row)
        add_hidden_share(report["rows"], host.card(gpu).host_bytes_per_second)
        save(report, out)  # after each, in case the machine is taken away
    report["faults"] = faults(report)
    save(report, out)
    print(f"\n{table(report['rows'])}\n", *report["faults"] or ["All passed."], sep="\n")
    return int(bool(report["faults"]))


def with_only(gpu: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The tests use the first card that they see."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    return {**environment, "CUDA_VISIBLE_DEVICES": visible.split(",")[gpu] if visible else str(gpu)}


def run_python(
    arguments: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None
) -> Result:
    start, command = time.monotonic(), [sys.executable, *arguments]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.kill()  # its workers end with it
            output = f"{process.communicate()[0]}\nEnded after {seconds:.0f} s."
    print(output, flush=True)
    return {"exit_code": process.returncode, "seconds": time.monotonic() - start, "output": output}


def full_size_rows(host: "Host", gpu: int, deadline: float) -> Iterator[Result]:
    from shardstudio.cli.bench.timed_rows import Row, time_rows
    from shardstudio.settings import Hardware, Settings
    from shardstudio.units import GIB

    for cap in CAPS_GIB:
        for kind in ("flux", "inpaint"):
            row: Result = {"skipped": "There was no time left."}
            hardware = Hardware(gpus=(gpu,), cap={gpu: cap * GIB} if cap else {})
            with contextlib.suppress(TimeoutError), _until(deadline):
                settings, rows = Settings(hardware=hardware), [Row(kind, "stages")]
                row = time_rows(rows, settings, host, full_size=True, runs=1)[0]
            name = f"{kind}, {f'capped to {cap} GiB' if cap else 'uncapped'}"
            yield row | {"name": name, "kind": kind}


def add_hidden_share(rows: Sequence[Result], link_bytes_per_second: float) -> None:
    """Of the last row's transfers or arithmetic, whichever is shorter: what ran under the other.

    The arithmetic's time is that of a row which streams no block. A small card has none.
    """
    from shardstudio.cli.bench.timed_rows import STEPS

    last = rows[-1]
    alike = (row for row in rows if row["kind"] == last["kind"] and "skipped" not in row)
    resident = next((row for row in alike if not row["streamed_bytes_per_step"]), None)
    if resident and last.get("streamed_bytes_per_step"):
        computing = resident["median_seconds"]
        sending = STEPS * last["streamed_bytes_per_step"] / link_bytes_per_second
        saved = computing + sending - last["median_seconds"]
        last["hidden_share"] = saved / min(computing, sending)


@contextlib.contextmanager
def _until(deadline: float) -> Iterator[None]:
    others = set(multiprocessing.active_children())

    def expire(*_: object) -> None:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # or the threads that wait for it would hold up the exception
        raise TimeoutError

    if (left := deadline - time.monotonic()) <= 0:
        expire()
    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, left)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def faults(report: Result) -> list[str]:
    found = [f"FAULT: {name} failed." for name in ("doctor", "tests") if report[name]["exit_code"]]
    for row in report["rows"]:
        if "skipped" in row:
            found.append(f"FAULT: {row['name']}: {row['skipped']}")
            continue
        if (hidden := row.get("hidden_share", 1)) < LEAST_HIDDEN:
            found.append(f"FAULT: {row['name']}: prefetching hides only {hidden:.0%}.")
        for card, peak in row["peak_bytes"].items():
            # A real peak has the workspaces in it, as they come from torch's allocator.
            forecast = row["forecast_peak_bytes"][card] + row["forecast_workspace_bytes"][card]
            if peak > forecast:
                found.append(
                    f"FAULT: {row['name']}: the forecast is {peak - forecast:,} bytes low."
                )
    return found


def table(rows: Sequence[Result]) -> str:
    from shardstudio.planning import report

    sizes = {
        "forecast MiB": "forecast_peak_bytes",
        "+ workspace": "forecast_workspace_bytes",
        "peak": "peak_bytes",
        "reserved": "reserved_peak_bytes",
        "budget": "budget_bytes",
    }
    durations = "load s", "estimated s", "picture s", "denoising s"
    lines = [("row", *sizes, "retries", *durations, "hidden")]
    for row in (row for row in rows if "skipped" not in row):
        times = [row["load_seconds"], row["estimated_picture_seconds"]]
        times += [row["whole_picture_seconds"][0], row["median_seconds"]]
        lines.append(
            (
                row["name"],
                *(str(sum(row[key].values()) >> 20) for key in sizes.values()),
                str(sum(row["allocator_retries"].values())),
                *(f"{seconds:.2f}" for seconds in times),
                f"{row['hidden_share']:.0%}" if "hidden_share" in row else "",
            )
        )
    return report.table(lines)


if __name__ == "__main__":
    sys.exit(main())
