"""Holds full-size Flux on two simulated A10s to the figures that docs/speed.md rests on.

``python -m benchmarks.simulation`` takes about two minutes, and exits 1 if one has got worse.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

from shardstudio.cli.main import main as run_command

_STOCK_STEP_SECONDS, _LEAST_GAIN = 1.58, 1.65


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "bench.json")
        flags = "--assume-gpus", "2xa10", "--assume-link", "pcie3", "--strategy", "sequence"
        if code := run_command(["bench", *flags, "--out", str(file)]):
            return code
        one, batch = json.loads(file.read_text())["rows"]
    stock_seconds = one["stock_step_seconds"]
    holds = {
        "stock's step": math.isclose(stock_seconds, _STOCK_STEP_SECONDS, rel_tol=0.03),
        "a step's gain": stock_seconds / one["step_seconds"] > _LEAST_GAIN,
        "a batch's gain": batch["stock_picture_seconds"] / batch["picture_seconds"] > _LEAST_GAIN,
    }
    for name, is_held in holds.items():
        print(f"{name}: {'holds' if is_held else 'FAULT'}")
    return 0 if all(holds.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
