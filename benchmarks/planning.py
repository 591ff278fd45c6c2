"""How long a plan takes, from the configurations, for the real models at 1024 x 1024."""

import statistics
import timeit

from app.checkpoints import Selection, describe
from app.engine import profiles
from app.engine.plans import assumed_host
from app.planning import Workload
from app.settings import Hardware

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


def milliseconds(selection: Selection, cards: str, hardware: Hardware) -> float:
    stack, host, work = describe(selection), assumed_host(cards), Workload(1024, 1024, pictures=8)
    times = timeit.repeat(
        lambda: profiles.planner(stack, work, host, hardware).plan(), number=1, repeat=7
    )
    return 1000 * statistics.median(times)


def main() -> None:
    choices = Hardware(), Hardware(prefer="throughput"), Hardware(strategy="stages")
    for selection in (
        Selection("flux-dev", ("union-pro-2",)),
        Selection("sdxl-inpaint"),
    ):
        for cards in CARDS:
            figures = (f"{milliseconds(selection, cards, choice):4.0f}" for choice in choices)
            print(f"{selection.model:14}{cards:18} ms for latency, throughput, stages:", *figures)


if __name__ == "__main__":
    main()
