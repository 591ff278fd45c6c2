"""What routing adds to a picture, in Python.

The difference between two whole runs drowns in noise, so this times the hooks themselves. The
bridge's cost is that of one small operation, times the number of operations that it sees.
"""

import functools
import threading
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardstudio.checkpoints import synthetic
from shardstudio.cli.bench.timed_rows import task_for
from shardstudio.planning import assumed
from shardstudio.protocol import Baseline
from shardstudio.routing import bridge_devices, route
from shardstudio.routing.model import Router
from shardstudio.worker.service import Channel
from shardstudio.worker.services.baselines import StockPipeline

spent_seconds: dict[str, float] = dict.fromkeys(("enter", "leave", "read"), 0.0)


class Counter(TorchFunctionMode):
    operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        return func(*args, **(kwargs or {}))


def timed(hook: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = hook(*args, **kwargs)
        spent_seconds[hook.__name__] += time.perf_counter() - start
        return result

    return call


def bridge_seconds_per_operation() -> float:
    one, count = torch.ones(1), 20_000
    measure = functools.partial(timeit.repeat, lambda: one + one, number=count)
    with bridge_devices():
        bridged = min(measure())
    return (bridged - min(measure())) / count


def main() -> None:
    for name in spent_seconds:
        setattr(Router, name, timed(getattr(Router, name)))
    channel = Channel(lambda _: None, threading.Event())
    each_seconds = bridge_seconds_per_operation()
    print(f"The bridge adds {each_seconds * 1e6:.1f} microseconds to an operation")
    for kind in ("flux", "inpaint"):
        for title, stack in (
            ("demo", synthetic.demo(kind)),
            ("bench", synthetic.compute_bound(kind)),
        ):
            dtypes = dict.fromkeys(stack.networks, "float32")
            stock = StockPipeline(Baseline("one-device", stack, assumed([2**32], "cpu"), dtypes))
            stock.start(channel)
            route(stock.pipes.drawing(task_for(stack).inputs))
            counter = Counter()
            with counter:
                stock.run(task_for(stack), channel)
            spent_seconds.update(dict.fromkeys(spent_seconds, 0.0))
            spans = [stock.run(task_for(stack), channel).denoising_span for _ in range(5)]
            seconds = sum(end - start for start, end in spans)
            hooks_seconds = spent_seconds["enter"] + spent_seconds["leave"]
            print(
                f"{kind}, {title} model: of a picture's denoising time, the hooks take "
                f"{hooks_seconds / seconds:.2%}, and the bridge would take "
                f"{len(spans) * counter.operations * each_seconds / seconds:.2%}. Reading the "
                f"placement takes {1000 * spent_seconds['read'] / len(spans):.0f} ms a picture."
            )


if __name__ == "__main__":
    main()
