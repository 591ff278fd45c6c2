"""Has the chosen cards, their links and their collectives measured, when a plan depends on it."""

import contextlib
import math
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardstudio.engine.fleet.processes import WorkerFailed, Workers, ask_once, ignore, never
from shardstudio.engine.fleet.speeds import Speeds, load_speeds, save_speeds, speeds_file
from shardstudio.errors import without_secrets
from shardstudio.events import Notice
from shardstudio.machine import monitor
from shardstudio.planning import Card, Host, Plan
from shardstudio.planning.hardware import plausible
from shardstudio.planning.hardware.cards import CardSpeeds
from shardstudio.planning.plan import cards_of
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.protocol import Measure, TimeCollectives, Update
from shardstudio.settings import Hardware

_BUSY_PERCENT = 30  # more than a desktop takes
_LEAST_WARM_STEPS = 2


class Measurements:
    """One thread at a time measures. Any may read, as the tables are replaced and not changed."""

    def __init__(self, host: Host, hang_seconds: float, *, fresh: bool = False) -> None:
        self._host, self._hang_seconds = host, hang_seconds
        self._file = speeds_file(host)
        if self._file and fresh:
            save_speeds(self._file, Speeds())
        self._speeds = load_speeds(self._file) if self._file and not fresh else Speeds()
        self._retrying = False  # without peer access, which has yet to prove the remedy
        self._no_collectives = host.no_collectives
        self._used_bytes: dict[int, int] = {}  # of the cards that NVML cannot read
        self._tried: set[frozenset[int]] = set()
        self.doubted: set[int] = set()  # the cards whose measured speeds were not kept
        self._measuring = threading.Lock()
        self._keeping = threading.Lock()  # pictures that end together each bring a correction

    @property
    def running(self) -> bool:
        return self._measuring.locked()

    def applied_to(self, host: Host, via_host: bool = False) -> Host:
        speeds = self._speeds

        def measured(card: Card) -> Card:
            card = replace(card, used_bytes=self._used_bytes.get(card.index, card.used_bytes))
            failed = speeds.failed_kernels.items()
            card = card.failing({name: fault for (i, name), fault in failed if i == card.index})
            return speeds.cards[card.index].given_to(card) if card.index in speeds.cards else card

        host = replace(
            host,
            cards=tuple(map(measured, host.cards)),
            links={**host.links, **speeds.links},
            no_peer_access=speeds.no_peer_access,
            no_collectives=self._no_collectives,
            corrections=speeds.corrections,
        )
        collectives = {
            cards: rate
            for (cards, peer_access), rate in speeds.collectives.items()
            if peer_access == host.allows_peer_access(cards, via_host)
        }
        return replace(host, collectives=collectives)

    def could_change_the_plan(self, hardware: Hardware) -> bool:
        """Whether the speeds could change the plan, or a corrupt link its collectives."""
        cards = self._host.selected(hardware).cards
        alike = len({card.name for card in cards}) == 1
        named = STRATEGIES.get(hardware.strategy)
        return len(cards) > 1 and not (alike and named and not named.has_ranks)

    def are_missing(self, hardware: Hardware) -> bool:
        with self._measuring:  # they may be on their way
            chosen = self.applied_to(self._host).selected(hardware)
            real = all(card.uuid for card in chosen.cards)
            return real and not chosen.measured and _indices(chosen.cards) not in self._tried

    def start(self, hardware: Hardware) -> None:
        """Measure in the background, so that the page's forecasts rest on real speeds."""
        if self.are_missing(hardware):
            threading.Thread(target=self.measure, args=(hardware,), daemon=True).start()

    def measure(
        self,
        hardware: Hardware,
        update: Callable[[Update], None] = ignore,
        abandon: Callable[[], bool] = never,
    ) -> None:
        """Opens a context on the chosen cards alone. If it fails, their speeds stay assumed."""
        chosen = self._host.selected(hardware)
        with self._measuring:
            readings = {card.index: monitor.read(card.uuid) for card in chosen.cards}
            if any((r.utilisation_percent or 0) > _BUSY_PERCENT for r in readings.values()):
                self._file = None  # another program slows them, so these must not be remembered
            if found := self._measured(hardware, update, abandon):
                self._keep(found, readings, hardware.via_host)
            self._tried.add(_indices(chosen.cards))

    def _measured(
        self, hardware: Hardware, update: Callable[[Update], None], abandon: Callable[[], bool]
    ) -> Host | None:
        while True:  # a kernel that fails may end the worker, and the next one leaves it out
            setup = Measure(self.applied_to(self._host).selected(hardware), hardware.via_host)
            try:
                return ask_once(setup, self._hang_seconds, ignore, abandon, virtual=self._virtual)
            except WorkerFailed as error:
                if not error.failure.kernels:
                    update(Notice(f"The GPUs could not be measured: {without_secrets(str(error))}"))
                    return None
                self._keep_failed(error.failure.kernels)

    def _keep_failed(self, faults: Mapping[int, Mapping[str, str]]) -> None:
        failed = {
            (card, name): without_secrets(fault)
            for card, own in faults.items()
            for name, fault in own.items()
        }
        self._remember(Speeds(failed_kernels=failed))

    def _keep(self, found: Host, readings: Mapping[int, monitor.Reading], via_host: bool) -> None:
        self._keep_failed({card.index: dict(card.failed_kernels) for card in found.cards})
        cards = [card for card in found.cards if card.measured]
        self._used_bytes = self._used_bytes | {
            card.index: card.used_bytes for card in cards if readings[card.index].free_bytes is None
        }
        links = dict(found.links)
        if not self._virtual:
            self.doubted = {card.index for card in cards if not plausible.are_card_speeds(card)}
            for pair, link in found.links.items():
                if not plausible.is_link_speed(link.bytes_per_second):
                    self.doubted |= set(pair)
                if self.doubted & set(pair):  # whether it is sound still holds
                    links[pair] = replace(link, bytes_per_second=found.link_bytes_per_second)
        rates = {c.index: CardSpeeds.of(c) for c in cards if c.index not in self.doubted}
        with self._keeping:
            self._speeds = self._speeds.updated(Speeds(links=links))
        # Copies through the host say nothing of the direct links that another start may use.
        self._remember(Speeds(rates, {} if via_host else links))

    def note_steps(self, family: str, plan: Plan, step_seconds: Sequence[float]) -> None:
        """Those of a picture that had the plan's first group to itself, and skipped nothing.

        Only measured cards count, or the correction would be wrong once they are measured.
        """
        cards, estimate = cards_of(plan.groups[0]), plan.uncorrected_step_seconds
        warm = step_seconds[1:]  # the first also warms up, and may run the modulation layers
        if estimate and len(warm) >= _LEAST_WARM_STEPS and cards <= self._speeds.cards.keys():
            trial, ratio = (family, plan.strategy, cards), statistics.median(warm) / estimate
            if not (self._virtual or plausible.is_correction(ratio)):
                return
            # Halfway, so that one job beside a game does not spoil what is known.
            if any(known[0] == family for known in self._speeds.corrections):
                ratio = math.sqrt(ratio * self.applied_to(self._host).correction(trial))
            self._remember(Speeds(corrections={trial: ratio}))

    def untimed_group(self, plan: Plan, hardware: Hardware) -> frozenset[int] | None:
        """The cards on which NCCL was chosen over another way, by a guess at its speed."""
        host = self.applied_to(self._host, hardware.via_host)
        transports = STRATEGIES[plan.strategy].usable_transports(host, hardware)
        is_chosen = hardware.strategy == "auto" or len(transports) > 1
        is_real = all(card.uuid for card in host.cards)
        if not (plan.collective_groups and is_chosen and is_real):
            return None
        cards = cards_of(plan.groups[0])
        return None if cards in host.collectives else cards

    def time_collectives(
        self,
        cards: frozenset[int],
        hardware: Hardware,
        update: Callable[[Update], None] = ignore,
        abandon: Callable[[], bool] = never,
    ) -> float:
        """In bytes a second. Raises WorkerFailed if their self-test fails."""
        peer_access = self.applied_to(self._host).allows_peer_access(cards, hardware.via_host)
        with self._measuring, tempfile.TemporaryDirectory(prefix="shardstudio-") as folder:
            order, store = tuple(sorted(cards)), Path(folder, "store")
            setups = [
                TimeCollectives(self._host, order, rank, store, peer_access)
                for rank in range(len(cards))
            ]
            group = Workers(setups, self._hang_seconds, virtual=self._virtual)
            with contextlib.closing(group):
                rate = min(group.started(update, abandon))
        if len(cards) > 1 and (self._virtual or plausible.is_link_speed(rate)):
            self._remember(Speeds(collectives={(cards, peer_access): rate}))
        elif len(cards) > 1:  # until the next start, so that it is not timed again and again
            assumed = {(cards, peer_access): self._host.link_bytes_per_second}
            with self._keeping:
                self._speeds = self._speeds.updated(Speeds(collectives=assumed))
        return rate

    @contextlib.contextmanager
    def self_test(
        self,
        groups: Sequence[frozenset[int]],
        hardware: Hardware,
        update: Callable[[Update], None],
    ) -> Iterator[None]:
        """Round a start of ranks. If they fail a self-test, the caller should plan again.

        A kernel that fails is left out. NCCL goes without peer access, and if that fails too, later
        plans do without it. ``groups`` has the cards of each group that uses it.
        """
        try:
            yield
        except WorkerFailed as error:
            if error.failure.kernels:
                self._keep_failed(error.failure.kernels)
                update(Notice(without_secrets(str(error))))
                return
            if error.failure.kind != "collectives":
                raise
            host = self.applied_to(self._host)
            direct = any(host.allows_peer_access(cards, hardware.via_host) for cards in groups)
            with self._keeping:
                self._speeds = replace(self._speeds, no_peer_access=direct)
            # A test that was given up may only have been slow, so the next start tries anew.
            self._retrying = direct and not error.failure.is_loss
            cause = without_secrets(str(error))
            reason = f"NCCL failed its self-test: {cause}."
            if direct:
                update(Notice(f"{reason} Trying again without peer access between the GPUs."))
                return
            if "shm" in str(error).lower() or "shared memory" in str(error):
                reason += " Enlarge /dev/shm (Docker's --shm-size), or set NCCL_SHM_DISABLE=1."
            update(Notice(f"{reason} From now on, the GPUs exchange through host memory."))
            self._no_collectives = f"that failed its self-test ({cause})"
        else:
            if groups and self._retrying:
                self._retrying = False
                self._remember(Speeds(no_peer_access=True))

    @property
    def _virtual(self) -> bool:
        return self._host.backend == "vgpu"

    def _remember(self, found: Speeds) -> None:
        """The file is read again, since `doctor` may have measured anew beside a server."""
        with self._keeping:
            self._speeds = self._speeds.updated(found)
            if self._file:
                save_speeds(self._file, load_speeds(self._file).updated(found))


def _indices(cards: Iterable[Card]) -> frozenset[int]:
    return frozenset(card.index for card in cards)
