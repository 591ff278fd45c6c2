"""The parts of `make gpu-check` that need no GPU."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu_check
from shardstudio.checkpoints import synthetic
from shardstudio.planning import assumed

PASSED = {"doctor": {"exit_code": 0}, "tests": {"exit_code": 0}}


@pytest.mark.posix
def test_rows_put_forecasts_beside_peaks_and_a_low_one_is_a_fault(monkeypatch):
    monkeypatch.setattr(
        synthetic,
        "full_size",
        lambda selection: synthetic.demo("flux" if selection.controlnets else "inpaint"),
    )
    monkeypatch.setattr(gpu_check, "CAPS_GIB", (12,))
    rows = list(gpu_check.full_size_rows(assumed([2**35], "vgpu"), 0, time.monotonic() + 200))
    assert [row["budget_bytes"] for row in rows] == [{0: 12 * 2**30}] * 2
    assert gpu_check.faults(PASSED | {"rows": rows}) == []
    assert "inpaint, capped to 12 GiB" in gpu_check.table(rows)
    rows[0]["peak_bytes"][0] = rows[0]["forecast_peak_bytes"][0] + 5
    assert gpu_check.faults(PASSED | {"rows": rows, "tests": {"exit_code": 1}}) == [
        "FAULT: tests failed.",
        "FAULT: flux, capped to 12 GiB: the forecast is 5 bytes low.",
    ]


@pytest.mark.parametrize(("seconds", "hidden"), [(4.0, 1.0), (5.5, 0.25)])
def test_streaming_that_does_not_hide_is_a_fault(seconds, hidden):
    """Four steps compute for 4 s, and their weights take 2 s to arrive."""
    row = {"name": "flux", "kind": "flux", "peak_bytes": {}}
    rows = [
        row | {"streamed_bytes_per_step": 0, "median_seconds": 4.0},
        row | {"streamed_bytes_per_step": 5e9, "median_seconds": seconds},
    ]
    gpu_check.add_hidden_share(rows, 1e10)
    assert rows[1]["hidden_share"] == hidden
    expected = ["FAULT: flux: prefetching hides only 25%."] * (hidden < 1)
    assert gpu_check.faults(PASSED | {"rows": rows}) == expected


def test_what_outlasts_the_time_is_ended_and_is_a_fault():
    hung = gpu_check.run_python(["-c", "import time; time.sleep(600)"], 0.2)
    rows = list(gpu_check.full_size_rows(assumed([2**35], "vgpu"), 0, time.monotonic()))
    assert len(gpu_check.faults(PASSED | {"doctor": hung, "rows": rows})) == 1 + 6


def test_neither_it_nor_its_tests_need_gradio():
    script = (
        "import sys; sys.modules['gradio'] = sys.modules['playwright'] = None\n"
        "import pytest, shardstudio.cli.bench, shardstudio.cli.doctor\n"
        "from benchmarks.gpu_check import TESTS\n"
        "sys.exit(pytest.main([*TESTS, '--collect-only']))"
    )
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "tests/cuda/test_cuda.py::" in done.stdout


@pytest.mark.posix
@pytest.mark.spawns
def test_a_worker_that_hangs_is_ended_at_the_deadline(monkeypatch, in_workers):
    # A failure shows as the test's own time limit.
    in_workers("import sys, time\nif '--multiprocessing-fork' in sys.argv: time.sleep(3600)")
    monkeypatch.setattr(
        synthetic,
        "full_size",
        lambda selection: synthetic.demo("flux" if selection.controlnets else "inpaint"),
    )
    rows = gpu_check.full_size_rows(assumed([2**35], "cpu"), 0, time.monotonic() + 2)
    assert [row["skipped"] for row in rows] == ["There was no time left."] * 6


def test_the_tests_see_only_the_chosen_card():
    name = "CUDA_VISIBLE_DEVICES"
    assert gpu_check.with_only(1, {"A": "b"}) == {"A": "b", name: "1"}
    assert gpu_check.with_only(1, {name: "3,GPU-5e"}) == {name: "GPU-5e"}
