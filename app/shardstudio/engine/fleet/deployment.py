"""A plan that is loaded: its groups, their pictures in flight, and its share of the cards."""

import contextlib
import itertools
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardstudio.checkpoints import Selection, Stack
from shardstudio.engine.fleet.processes import Abandoned, Workers, ignore, never, result_of
from shardstudio.errors import StudioError
from shardstudio.machine import ram, windows
from shardstudio.planning import Host, Plan
from shardstudio.protocol import Load, Share, Update
from shardstudio.settings import Hardware


class FilesRewritten(StudioError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} keeps changing. Try again when it has been written to its end.")
        self.name = name


@dataclass(eq=False)
class InFlight:
    """A picture in flight, as far as it constrains the others in its group."""

    most_in_flight: int
    shared_state: object  # what it sets on the group's models: LoRAs and VAE tiling
    alone: bool = True  # in its group, so far


class Deployment:
    def __init__(
        self, selection: Selection, stack: Stack, host: Host, hardware: Hardware, plan: Plan
    ) -> None:
        self.selection, self.stack, self.host = selection, stack, host
        self.hardware, self.plan = hardware, plan
        self.needed_bytes: dict[int, int] = {}  # by card, the most for any job so far
        self.budget_bytes: dict[int, int] = {}
        self.expect(plan, host)
        self._share: Share | None = None
        self.groups: list[Workers] = []
        self.in_flight: dict[Workers, list[InFlight]] = {}
        self.used_at = time.monotonic()
        self.ready = False
        self.retired = False  # takes no more pictures
        self._stores: Path | None = None

    @property
    def usable(self) -> bool:
        return self.ready and not self.retired and not any(group.dead for group in self.groups)

    @property
    def idle(self) -> bool:
        return not any(self.in_flight.values())

    @property
    def cards(self) -> frozenset[int]:
        return frozenset(self.needed_bytes)

    def check_files(self) -> None:
        """After a picture. Streamed weights are read in each step, so it may have some of each."""
        for part in self.stack.networks.values():
            if part.is_rewritten:
                self.retired = True
                raise FilesRewritten(part.name)

    def expect(self, plan: Plan, host: Host) -> None:
        """Take note of a job's plan on this placement, and of the host that it was made for."""
        needed = {gpu.index: gpu.needed_bytes for gpu in plan.gpus if gpu.peak_bytes}
        self.needed_bytes = {c: max(n, self.needed_bytes.get(c, 0)) for c, n in needed.items()}
        self.budget_bytes = {c.index: host.budget_bytes(c, self.hardware) for c in host.cards}

    def share(self, share: Share) -> None:
        if self.ready and share != self._share:
            self._share = share
            for group in self.groups:
                group.tell(share)

    def load(
        self,
        hang_seconds: float,
        update: Callable[[Update], None] = ignore,
        abandon: Callable[[], bool] = never,
    ) -> None:
        failed = False

        def start(group: Workers) -> None:
            nonlocal failed
            try:
                group.started(
                    update if group is self.groups[0] else ignore, lambda: failed or abandon()
                )
            except Abandoned:
                if not failed:
                    raise
            except Exception:
                failed = True
                raise

        virtual = self.host.backend == "vgpu"
        for index in range(len(self.plan.groups)):
            with self._setups(index) as setups:
                self.groups.append(Workers(setups, hang_seconds, virtual=virtual, abandon=abandon))
        self.in_flight = {group: [] for group in self.groups}
        with ThreadPoolExecutor(len(self.groups)) as pool:
            try:
                for starting in [pool.submit(start, group) for group in self.groups]:
                    result_of(starting)
            except KeyboardInterrupt:  # or the pool would wait for the whole load
                failed = True
                raise
        self.ready = True

    @contextlib.contextmanager
    def _setups(self, group: int) -> Iterator[list[Load]]:
        """One for each process. Our ends of their pipes then close, so each sees another's end."""
        ranks = range(1 if self.plan.in_threads else len(self.plan.groups[group]))
        store, pipes = None, [dict[int, Any]() for _ in ranks]
        if self.plan.transport == "nccl":
            self._stores = self._stores or Path(tempfile.mkdtemp(prefix="shardstudio-"))
            store = self._stores / str(group)
        with contextlib.ExitStack() as ends:
            if self.plan.transport == "pipes":
                for one, other in itertools.combinations(ranks, 2):
                    pipes[one][other], pipes[other][one] = map(
                        ends.enter_context, multiprocessing.Pipe()
                    )
            yield [
                Load(self.stack, self.host, self.hardware, self.plan, group, r, store, pipes[r])
                for r in ranks
            ]

    def free_group(self, picture: InFlight) -> Workers | None:
        def has_room(group: Workers) -> bool:
            taken = self.in_flight[group]
            agree = all(other.shared_state == picture.shared_state for other in taken)
            return agree and len(taken) < min(other.most_in_flight for other in (picture, *taken))

        return min(
            filter(has_room, self.groups), key=lambda g: len(self.in_flight[g]), default=None
        )

    def add(self, group: Workers, picture: InFlight) -> None:
        for other in self.in_flight[group]:
            other.alone = picture.alone = False
        self.in_flight[group].append(picture)

    def close(self) -> None:
        self.retired = True
        for group in self.groups:
            group.close()
        if self._stores:
            shutil.rmtree(self._stores, ignore_errors=True)


def held_bytes(deployments: Sequence[Deployment], card: int) -> int:
    """What they may take of a card, with the reserve for each one's own context."""
    return sum(
        loaded.needed_bytes[card] + loaded.host.reserve_bytes(loaded.hardware)
        for loaded in deployments
        if card in loaded.cards
    )


def fit_together(plan: Plan, others: Sequence[Deployment], *, is_loaded: bool) -> bool:
    counts_host = not is_loaded and plan.host.available_bytes is not None
    if counts_host and plan.host.private_bytes > ram.available_bytes():
        return False
    room_bytes = None if is_loaded else windows.commit_room_bytes()
    if room_bytes is not None and plan.host.commit_bytes > room_bytes:
        return False
    return all(
        gpu.needed_bytes + held_bytes(others, gpu.index) <= gpu.budget_bytes
        for gpu in plan.gpus
        if gpu.peak_bytes
    )


def share_of(loaded: Deployment, others: Sequence[Deployment]) -> Share:
    """What it needs and an equal part of what is left, as none can free another's cache."""
    limits = {}
    for card, needed in loaded.needed_bytes.items():
        spare = max(0, loaded.budget_bytes[card] - needed - held_bytes(others, card))
        limits[card] = needed + spare // (1 + sum(card in other.cards for other in others))
    return Share(limits, alone=not any(loaded.cards & other.cards for other in others))
