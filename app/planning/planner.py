"""Makes a Plan for each strategy, and chooses among them."""

import bisect
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from app.checkpoints import Stack
from app.errors import DoesNotFit
from app.planning import precision, storage
from app.planning.cards import Card, Host
from app.planning.footprint import Footprint
from app.planning.forecast import assemble
from app.planning.graph import Workload
from app.planning.plan import Group, HostForecast, MemorySaving, Plan
from app.planning.profile import Profiles
from app.planning.staging import Stager
from app.planning.strategies import REPLICAS, STAGES, STRATEGIES, Strategy
from app.planning.subjects import stack_profiles
from app.settings import Hardware
from app.units import memory_text, seconds_text

# Estimates are rough, so a plan with more cards or processes must win by a margin.
_CLEAR_GAIN = 1.15
_TIE = 1.03


class Planner:
    def __init__(
        self,
        stack: Stack,
        work: Workload,
        host: Host,
        hardware: Hardware,
        profiles: Profiles,
        ceiling_bytes: Mapping[int, int] | None = None,
    ) -> None:
        """``ceiling_bytes`` bounds a GPU's budget, after an out-of-memory error."""
        self.stack, self.work, self.hardware = stack, work, hardware
        self.host = host.selected(hardware)
        self.budgets = {card.index: host.budget_bytes(card, hardware) for card in self.host.cards}
        self._ceilings = {
            index: ceiling
            for index, ceiling in (ceiling_bytes or {}).items()
            if ceiling < self.budgets.get(index, 0)
        }
        self.budgets |= self._ceilings
        self.dtypes = precision.choose(stack, self.host, hardware.dtype)
        self._source = profiles
        self._profiles = stack_profiles(stack, self.dtypes, work.loras, profiles)
        self._pins = {name: card for name, card in hardware.pin.items() if name in stack.networks}
        self._caching = bool(hardware.block_cache) and stack.family.has_block_cache
        self._stagers = functools.cache(self._new_stager)
        self._beyond_host: list[HostForecast] = []  # of plans that only the host cannot hold

    def plan(self) -> Plan:
        """Raises DoesNotFit, saying what is missing and what would fit."""
        if self.hardware.strategy != "auto":
            return replace(self.named(self.hardware.strategy), reason="Chosen by name.")
        if reason := self._obstacle(STAGES):
            raise DoesNotFit(reason)
        self._beyond_host = []
        for saving in MemorySaving:
            if candidates := [*self._auto_candidates(saving)]:
                return self._choose(candidates)
        raise self._shortfall(STAGES, 1, self.host.cards)

    def named(self, name: str) -> Plan:
        strategy, count = STRATEGIES[name], len(self.host.cards)
        if reason := self._obstacle(strategy):
            raise DoesNotFit(reason)
        sizes, self._beyond_host = strategy.group_sizes(self.stack, count), []
        for saving in MemorySaving:
            for size in sizes:
                if plan := self._build(strategy, size, saving, count, use_all=size == count):
                    return plan
        cards = self._ranked()[: max(sizes)]
        if not strategy.has_ranks:
            raise self._shortfall(strategy, 1, cards)
        smallest = min(cards, key=lambda card: self.budgets[card.index])
        raise self._shortfall(strategy, len(cards), [smallest])

    def compare(self) -> dict[str, Plan | str]:
        """Each strategy's plan, or why there is none."""
        outcomes: dict[str, Plan | str] = {}
        for strategy in STRATEGIES:
            try:
                outcomes[strategy] = self.named(strategy)
            except DoesNotFit as error:
                outcomes[strategy] = str(error)
        return outcomes

    def refit(self, loaded: Plan) -> Plan:
        """The forecast for this request on a placement that is already loaded. It may not fit."""
        return replace(
            self._assemble(STRATEGIES[loaded.strategy], loaded.groups), reason=loaded.reason
        )

    @property
    def parameters(self) -> Mapping[str, int]:
        """By component."""
        return self._stager(STAGES, 1).footprint.parameters

    def _stager(self, strategy: Strategy, ranks: int) -> Stager:
        # One process is the same in any strategy.
        return self._stagers(strategy if ranks > 1 else STAGES, ranks)

    def _new_stager(self, strategy: Strategy, ranks: int) -> Stager:
        footprint = Footprint(
            self.stack,
            self._profiles,
            self.work,
            self.dtypes,
            strategy=strategy,
            ranks=ranks,
            storage=storage.chosen(self.hardware),
            block_cache=self._caching,
            workspaces=self.host.backend == "cuda",
        )
        return Stager(footprint, self.budgets, self._pins)

    def _obstacle(self, strategy: Strategy) -> str | None:
        if reason := strategy.obstacle(self.stack, self.hardware, len(self.host.cards)):
            return reason
        if self.hardware.compile and self.host.backend == "vgpu":
            return "Virtual GPUs have no compiler. Switch compile off."
        return precision.obstacle(self.host, self.hardware.dtype)

    def _ranked(self, by_room: bool = False) -> list[Card]:
        def rank(card: Card) -> tuple[float, ...]:
            # Rounded, so that a desktop's few megabytes do not reorder alike cards.
            room = -float(f"{self.budgets[card.index]:.2g}")
            merits = (room, -card.flops) if by_room else (-card.flops, room)
            return card.index not in self._pins.values(), *merits

        return sorted(self.host.cards, key=rank)

    def _build(
        self,
        strategy: Strategy,
        size: int,
        saving: MemorySaving,
        most_groups: int,
        *,
        use_all: bool = False,
        by_room: bool = False,
    ) -> Plan | None:
        cards, groups = self._ranked(by_room), []
        count = min(strategy.most_groups or most_groups, len(cards) // size)
        for start in range(0, count * size, size):
            if group := self._group(strategy, cards[start : start + size], saving, use_all):
                groups.append(group)
        while len(groups) >= strategy.least_groups:
            if (plan := self._assemble(strategy, groups)).host.fits:
                return plan
            self._beyond_host.append(plan.host)
            groups.pop()  # each has processes of its own
        return None

    def _group(
        self, strategy: Strategy, cards: Sequence[Card], saving: MemorySaving, use_all: bool
    ) -> Group | None:
        if not strategy.has_ranks:
            batch = self.work.pictures > 1 and not self.hardware.compile
            found = self._stager(strategy, 1).arrange(cards, saving, use_all=use_all, batch=batch)
            return (found,) if found else None
        ranks = [self._stager(strategy, len(cards)).arrange([card], saving) for card in cards]
        return tuple(filter(None, ranks)) if all(ranks) else None

    def _assemble(self, strategy: Strategy, groups: Sequence[Group]) -> Plan:
        footprint = self._stager(strategy, len(groups[0])).footprint
        one_at_a_time = self.hardware.compile  # compiling is not thread-safe
        plan = assemble(
            strategy.name, groups, footprint, self.host, self.budgets, one_at_a_time=one_at_a_time
        )
        if self._caching:
            note = "First-block caching skips most of some steps, which changes the picture."
            plan = replace(plan, notes=(*plan.notes, note))
        return replace(plan, notes=(*plan.notes, *self._ceiling_notes()))

    def _ceiling_notes(self) -> list[str]:
        return [
            f"GPU {index} has run out of memory, so only {memory_text(ceiling)} of it is planned "
            "for, until Unload or a change of hardware settings."
            for index, ceiling in sorted(self._ceilings.items())
        ]

    def _auto_candidates(self, saving: MemorySaving) -> Iterator[Plan]:
        count, pictures = len(self.host.cards), self.work.pictures
        # Streaming is so slow that every card's memory helps.
        sizes = [count] if saving == MemorySaving.BLOCKS_STREAMED else range(1, count + 1)
        for by_room in (False, True) if self._ranked() != self._ranked(True) else (False,):
            plans = (self._build(STAGES, size, saving, 1, by_room=by_room) for size in sizes)
            if not (fewest := next(filter(None, plans), None)):
                continue
            yield fewest
            size = fewest.cards_per_picture
            if pictures > 1 and not self._obstacle(REPLICAS):
                yield from filter(
                    None, [self._build(REPLICAS, size, saving, pictures, by_room=by_room)]
                )
            if pictures > 1 and size < count and self.hardware.prefer == "throughput":
                yield from filter(None, [self._build(STAGES, count, saving, 1)])
        if not self.host.no_collectives:
            yield from self._candidates_with_ranks(saving)

    def _candidates_with_ranks(self, saving: MemorySaving) -> Iterator[Plan]:
        for strategy in STRATEGIES.values():
            if not strategy.has_ranks or self._obstacle(strategy):
                continue
            for size in strategy.group_sizes(self.stack, len(self.host.cards)):
                if strategy.may_pay(self.work, self.host, self._ranked()[:size]):
                    yield from filter(
                        None, [self._build(strategy, size, saving, self.work.pictures)]
                    )

    def _choose(self, candidates: list[Plan]) -> Plan:
        latency = self.hardware.prefer == "latency"

        def seconds(plan: Plan, alone: bool) -> float:
            handicap = _CLEAR_GAIN if len(plan.groups[0]) > 1 else 1
            return handicap * (plan.picture_seconds if alone else plan.batch_seconds)

        best = min(seconds(plan, latency) for plan in candidates)
        close = [plan for plan in candidates if seconds(plan, latency) <= best * _TIE]
        chosen = min(close, key=lambda plan: (plan.cards_per_picture, seconds(plan, not latency)))
        goal, figure = (
            ("one picture soonest", chosen.picture_seconds)
            if latency
            else ("most pictures", chosen.batch_seconds)
        )
        cards = chosen.cards_per_picture
        reason = (
            f"Best for {goal}: an estimated {seconds_text(figure)} a picture, "
            f"on {cards} GPU{'s' * (cards > 1)} each."
        )
        if cards * len(chosen.groups) < len(self.host.cards):
            reason += " More would not help."
        return replace(chosen, reason=reason)

    def _shortfall(self, strategy: Strategy, ranks: int, cards: Sequence[Card]) -> DoesNotFit:
        if self._beyond_host:
            return _host_shortfall(
                min(self._beyond_host, key=lambda h: h.private_bytes), self.hardware
            )
        footprint, work = self._stager(strategy, ranks).footprint, self.work

        def fits_with(extra_bytes: int) -> bool:
            budgets = {index: budget + extra_bytes for index, budget in self.budgets.items()}
            return Stager(footprint, budgets, self._pins).can_fit(cards)

        def fits_at(width: int) -> bool:
            smaller = replace(work, width=width, height=height_at(width))
            planner = Planner(
                self.stack, smaller, self.host, self.hardware, self._source, self._ceilings
            )
            return planner._stager(strategy, ranks).can_fit(cards)

        def height_at(width: int) -> int:
            return max(1, round(width * work.height / work.width / multiple)) * multiple

        multiple, grain = self.stack.size_multiple, 2**16
        missing = grain * bisect.bisect_left(range(2**24), True, key=lambda n: fits_with(n * grain))
        widths = range(max(16, multiple), work.width, multiple)
        fitting = bisect.bisect_left(widths, True, key=lambda width: not fits_at(width))
        advice = "No size fits: add a GPU, raise a cap or free some memory."
        if fitting:
            width = widths[fitting - 1]
            advice = f"The largest size of this shape that fits is {width}x{height_at(width)}."
        return DoesNotFit(
            f"{work.width}x{work.height} does not fit, even with the weights streamed from host "
            f"memory: {memory_text(missing)} is missing{' on each GPU' * (len(cards) > 1)}. "
            + " ".join([advice, *self._ceiling_notes()])
        )


def _host_shortfall(least: HostForecast, hardware: Hardware) -> DoesNotFit:
    remedies = ["Close other programs", "raise the container's memory limit"]
    if hardware.strategy not in ("auto", STAGES.name):
        remedies.append("use the stages strategy, which needs one process")
    if hardware.fp8:
        remedies.append("switch fp8 off, so that streamed weights stay in their files")
    return DoesNotFit(
        f"The GPUs have room, but the workers need {memory_text(least.private_bytes)} of host "
        f"memory and {memory_text(least.available_bytes or 0)} is available, so they would be "
        f"killed. {', or '.join(remedies)}."
    )
