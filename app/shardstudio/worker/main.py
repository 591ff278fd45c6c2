"""A worker process's loop. It imports torch late, so that it notices its parent's end early."""

import contextlib
import functools
import logging
import os
import pkgutil
import queue
import re
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import tqdm

from shardstudio import protocol, settings, system
from shardstudio.errors import (
    OUT_OF_MEMORY,
    BadInput,
    CollectivesFailed,
    KernelsFailed,
    StopRequested,
    StudioError,
)
from shardstudio.protocol import SETUP, Failure, Result, Share, Stop, Stopped
from shardstudio.worker import logs
from shardstudio.worker.service import Channel, Service

_log = logging.getLogger(__name__)
_REPORT_SECONDS = 0.25
# By name, since most of them import torch and some processes need none of it.
_SERVICES = {
    protocol.Baseline: "services.baselines:StockPipeline",
    protocol.Depth: "services.small_models:DepthMaps",
    protocol.Enlarge: "services.enlarging:Enlarger",
    protocol.Fetch: "services.without_torch:Fetcher",
    protocol.Load: "runner:Runner",
    protocol.Measure: "services.measuring:Measurer",
    protocol.Outline: "services.tracing:Builder",
    protocol.Pictures: "services.without_torch:PictureWork",
    protocol.Poses: "services.poses:PoseFinder",
    protocol.Probe: "services.probe:Prober",
    protocol.Select: "services.small_models:Segmenter",
    protocol.TimeCollectives: "services.measuring:CollectiveTimer",
    protocol.Trace: "services.tracing:Tracer",
}


def main(connection: Connection, setup: protocol.Setup) -> None:
    for number in system.KEYBOARD_SIGNALS:  # they reach the parent too, which ends us
        signal.signal(number, signal.SIG_IGN)
    logs.start(settings.log_file())
    _log.info("A worker starts: %s", type(setup).__name__)
    sending, reporting = threading.Lock(), threading.Lock()
    last_report: protocol.Report | None = None
    stops: dict[int, threading.Event] = {}
    tasks: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()

    def send(task_id: int, message: object) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send((task_id, message))

    def report() -> None:
        nonlocal last_report
        with reporting:  # or an older reading could arrive after a newer one
            if (current := service.report()) != last_report:
                send(SETUP, current)
                last_report = current

    def listen() -> None:
        try:
            while True:
                task_id, message = connection.recv()
                if not isinstance(message, Stop):
                    stops[task_id] = threading.Event()
                    tasks.put((task_id, message))
                elif stop := stops.get(task_id):
                    stop.set()
        finally:
            os._exit(0)  # the parent is gone, and nothing else would free the GPUs

    def attempt(task_id: int, work: Callable[[Channel], object]) -> None:
        channel = Channel(functools.partial(send, task_id), stops.get(task_id, threading.Event()))
        outcome: protocol.Outcome
        try:
            outcome = Result(work(channel))
        except StopRequested:
            outcome = Stopped()
        except Exception as error:
            outcome = failure_of(error, _cards(setup))
        stops.pop(task_id, None)
        try:
            service.after_task()
            report()
        except Exception as error:  # after a fault, CUDA fails at every call
            if not isinstance(outcome, protocol.Failure):
                outcome = failure_of(error, _cards(setup))
        send(task_id, outcome)

    def keep_reporting() -> None:
        while True:
            report()
            time.sleep(_REPORT_SECONDS)

    threading.Thread(target=listen, daemon=True).start()
    tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process leaks
    try:
        service: Service = pkgutil.resolve_name(f"{__package__}.{_SERVICES[type(setup)]}")(setup)
    except Exception as error:  # opening a context on a full card, for one
        send(SETUP, failure_of(error, _cards(setup)))
        threading.Event().wait()  # for the engine, to which an exit would look like a crash
    logs.take_over_libraries()
    threading.Thread(target=keep_reporting, daemon=True).start()
    attempt(SETUP, service.start)
    with ThreadPoolExecutor(service.most_at_once) as pool:
        while True:
            task_id, task = tasks.get()
            if isinstance(task, Share):
                service.share(task)
            else:
                pool.submit(attempt, task_id, functools.partial(service.run, task))


def _cards(setup: protocol.Setup) -> list[int]:
    """Those that this process loads onto."""
    if isinstance(setup, protocol.TimeCollectives):
        return [setup.cards[setup.rank]]
    return setup.cards if isinstance(setup, protocol.Load) else []


def failure_of(error: Exception, cards: Sequence[int]) -> Failure:
    """What an exception means for the engine. ``cards`` are those that this process uses."""
    expected = isinstance(error, StudioError) and error.__cause__ is None
    _log.error("A task failed: %s", error, exc_info=None if expected else error)
    if cause := _out_of_memory(error):
        named = re.search(r"GPU (\d+)", str(cause))
        return Failure(str(cause), "memory", (int(named[1]),) if named else tuple(cards))
    if isinstance(error, KernelsFailed):
        return Failure(str(error), "kernels", kernels=error.faults)
    if isinstance(error, CollectivesFailed):
        return Failure(str(error), "collectives")
    if isinstance(error, StudioError):
        return Failure(str(error), "input" if isinstance(error, BadInput) else "error")
    return Failure(
        f"The worker failed with {type(error).__name__}: {error} (The traceback is in the log "
        "that `doctor` names.)"
    )


def _out_of_memory(error: BaseException | None) -> RuntimeError | None:
    """Also where it has been explained as something else, such as a LoRA that does not load."""
    while error is not None:
        if isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error)):
            return error
        error = error.__cause__
    return None
