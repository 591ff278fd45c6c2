"""Whether the web process stops growing, over 4,000 jobs of which half come by OpenAI's routes.

Each of the others is a new Gradio session, which is what costs most. It exits 1 if the process
still grows fast in the second half. An argument gives another number of jobs. docs/sharing.md
has the figures.
"""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.server import Server
from benchmarks.visitor import Visitor
from shardstudio.settings import ASSETS

VISITORS, JOBS_EACH, USUAL_JOBS = 20, 10, 4000
MOST_BYTES_A_JOB = 10_000  # the allocator grows in steps of 4 MB, so less cannot be told from 0
_SCENE = ASSETS / "examples/scene.png"


def _ask(visitor: Visitor) -> None:
    """Every fifth job has an upload."""
    for number in range(JOBS_EACH):
        is_edit = number % 5 == 0
        fields: dict[str, Any] = {"prompt": f"red {number}", "steps": 1}
        if visitor.has_key:
            form = "url" if number % 2 else "b64_json"
            [_] = visitor.images(
                {"image": _SCENE} if is_edit else {}, response_format=form, **fields
            )
        elif is_edit:
            [_], _ = visitor.call("edit", image=visitor.upload(_SCENE), **fields)
        else:
            [_], _ = visitor.call("flux_controlnet", **fields)


def main(rounds: int) -> int:
    jobs, sizes = [], []
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(VISITORS) as pool:
        server = Server(Path(name))
        try:
            visitors = server.visitors(VISITORS)
            for done in range(1, rounds + 1):
                list(pool.map(_ask, visitors))
                jobs.append(done * VISITORS * JOBS_EACH)
                sizes.append(server.memory_bytes())
                print(f"{jobs[-1]} jobs: {sizes[-1] / 1e6:.1f} MB", flush=True)
        finally:
            server.stop()
    last = slice(-1 - rounds // 2, None)
    growth = statistics.linear_regression(jobs[last], sizes[last]).slope
    print(f"Over the second half: {growth / 1000:.1f} kB a job")
    return growth > MOST_BYTES_A_JOB


if __name__ == "__main__":
    jobs = int(sys.argv[1]) if sys.argv[1:] else USUAL_JOBS
    sys.exit(main(jobs // (VISITORS * JOBS_EACH)))
