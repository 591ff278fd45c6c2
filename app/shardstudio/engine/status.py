"""What the GPU panel shows. It comes from NVML and the workers' last reports, so it never waits."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from shardstudio.engine.engine import Engine
from shardstudio.events import Cell, Done
from shardstudio.machine import monitor
from shardstudio.planning import Card, Plan

HISTORY_SECONDS = 60


@dataclass(frozen=True)
class GpuStatus:
    card: Card
    component_bytes: Mapping[str, int]
    working_bytes: int
    cached_bytes: int  # freed, but kept by our allocators for the next picture
    other_bytes: int  # other programs, and the driver's contexts
    reading: monitor.Reading
    history_bytes: tuple[int, ...] = ()  # in use, each second

    @property
    def used_bytes(self) -> int:
        """As other programs see it, and so with the cache."""
        ours = sum(self.component_bytes.values()) + self.working_bytes + self.cached_bytes
        return ours + self.other_bytes


@dataclass(frozen=True)
class Loaded:
    title: str
    plan: Plan
    ready: bool
    groups: tuple[tuple[tuple[Cell, ...], ...], ...]  # by group, then by rank


@dataclass(frozen=True)
class Status:
    gpus: tuple[GpuStatus, ...]
    loaded: tuple[Loaded, ...]
    jobs: int
    last_done: Done | None


class Watcher:
    """Samples NVML each second, however many people are looking."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._host = engine.fleet.host
        self._readings = {card.index: monitor.Reading() for card in self._host.cards}
        self._history = {index: deque[int](maxlen=HISTORY_SECONDS) for index in self._readings}
        self._closed = threading.Event()
        self._sample()
        threading.Thread(target=self._keep_sampling, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def status(self) -> Status:
        engine = self._engine
        weights: dict[int, Counter[str]] = {index: Counter() for index in self._readings}
        allocated: Counter[int] = Counter()
        reserved: Counter[int] = Counter()
        loaded = []
        # The latest first, since the panel has room for only two maps without scrolling.
        for deployment in sorted(engine.fleet.deployments, key=lambda each: -each.used_at):
            reports = [
                [report for report in group.reports if report] for group in list(deployment.groups)
            ]
            for report in (report for group in reports for report in group):
                for index, memory in report.memory.items():
                    allocated[index] += memory.allocated_bytes
                    reserved[index] += memory.reserved_bytes
                for cell in itertools.chain(*report.cells):
                    if cell.card is not None and not cell.streamed:
                        weights[cell.card][cell.component] += cell.size_bytes
            cells = tuple(tuple(own for each in group for own in each.cells) for group in reports)
            if not deployment.ready or any(reports):
                title = engine.resolver.library.public_name(deployment.selection.model)
                loaded.append(Loaded(title, deployment.plan, deployment.ready, cells))
        gpus = []
        for card in self._host.cards:
            reading, held = self._readings[card.index], weights[card.index].total()
            in_use = max(held, allocated[card.index])
            ours = max(in_use, reserved[card.index])
            other = card.used_bytes
            if reading.free_bytes is not None:
                other = max(0, card.total_bytes - reading.free_bytes - ours)
            history = tuple(self._history[card.index])
            working, cached = in_use - held, ours - in_use
            gpus.append(
                GpuStatus(card, weights[card.index], working, cached, other, reading, history)
            )
        return Status(tuple(gpus), tuple(loaded), len(engine.jobs()), engine.last_done)

    def _keep_sampling(self) -> None:
        while not self._closed.wait(1.0):
            self._sample()

    def _sample(self) -> None:
        self._readings = {card.index: monitor.read(card.uuid) for card in self._host.cards}
        for gpu in self.status().gpus:
            self._history[gpu.card.index].append(gpu.used_bytes)
