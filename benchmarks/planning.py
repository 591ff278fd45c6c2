"""How long a plan takes, from the shipped profiles, for the real models at 1024 x 1024."""

import statistics
import time
import timeit
from dataclasses import replace

from shardstudio.checkpoints import Selection, describe
from shardstudio.engine.fleet import profiles
from shardstudio.engine.plans import outcome
from shardstudio.planning import Workload, named_host
from shardstudio.settings import Hardware

CARDS = (
    "24GiB",
    "2x12GiB",
    "2x22731MiB",
    "24GiB,16GiB,12GiB",
    "l4x4",
    "8x4GiB",
    "8x8GiB",
    "a100x8",
)

SIZE = 1024, 1024
_PLAIN = Workload(*SIZE, controls=0, guided=False, pictures=8)
JOBS = {
    "Flux, a control": (Selection("flux-dev", ("union-pro-2",)), replace(_PLAIN, controls=1)),
    "Flux, two controls": (Selection("flux-dev", ("union-pro",)), replace(_PLAIN, controls=2)),
    "Flux, text": (Selection("flux-dev"), _PLAIN),
    "Fill": (Selection("flux-fill"), replace(_PLAIN, encodes=2)),
    "Kontext": (Selection("flux-kontext"), replace(_PLAIN, references=(SIZE,))),
    "klein 4B, text": (Selection("klein-4b"), _PLAIN),
    "klein 9B, 3 pictures": (Selection("klein-9b"), replace(_PLAIN, references=(SIZE,) * 3)),
    "SDXL inpainting": (Selection("sdxl-inpaint"), replace(_PLAIN, guided=True, encodes=2)),
}


def milliseconds(job: str, cards: str, hardware: Hardware, repeat: int = 7) -> float:
    """The median, in processor time, so that other programs change it little."""
    (selection, work), host = JOBS[job], named_host(cards)
    stack = describe(selection)
    times = timeit.repeat(
        lambda: outcome(profiles.planner(stack, work, host, hardware)),
        timer=time.thread_time,
        number=1,
        repeat=repeat,
    )
    return 1000 * statistics.median(times)


def main() -> None:
    choices = Hardware(), Hardware(prefer="throughput"), Hardware(strategy="stages")
    for job in JOBS:
        first = milliseconds(job, "2x22731MiB", Hardware(), repeat=1)
        print(f"{job}: {first:.0f} ms for the first plan, which reads the profiles")
        for cards in CARDS:
            figures = (f"{milliseconds(job, cards, choice):4.0f}" for choice in choices)
            print(f"  {cards:18} ms for latency, throughput, stages:", *figures)


if __name__ == "__main__":
    main()
