"""What routing adds to a step on one device.

The difference between two whole runs drowns in noise, so this times the hooks themselves.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from app.checkpoints import synthetic
from app.commands.timed_rows import task_for
from app.planning import assumed
from app.protocol import Baseline
from app.routing import route
from app.routing.model import Router
from app.worker.baselines import StockPipeline
from app.worker.service import Channel

spent_seconds: list[float] = []


def timed(hook: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = hook(*args, **kwargs)
        spent_seconds.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    for name in ("_enter", "_leave"):
        setattr(Router, name, timed(getattr(Router, name)))
    channel = Channel(lambda _: None, threading.Event())
    for kind in ("flux", "inpaint"):
        for title, stack in (
            ("demo", synthetic.demo(kind)),
            ("bench", synthetic.compute_bound(kind)),
        ):
            dtypes = dict.fromkeys(stack.networks, "float32")
            stock = StockPipeline(Baseline("one-device", stack, assumed([2**32], "cpu"), dtypes))
            stock.start(channel)
            route(stock.pipes.drawing(task_for(stack).inputs))
            stock.run(task_for(stack), channel)
            spent_seconds.clear()
            spans = [stock.run(task_for(stack), channel).denoising_span for _ in range(5)]
            share = sum(spent_seconds) / sum(end - start for start, end in spans)
            print(
                f"{kind}, {title} model: all hooks of a picture take {share:.2%} of its denoising"
            )


if __name__ == "__main__":
    main()
