"""Makes a Plan for each strategy, and chooses among them."""

import bisect
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardstudio.checkpoints import Stack
from shardstudio.errors import DoesNotFit
from shardstudio.planning import notes, precision
from shardstudio.planning.cost.footprint import Footprint
from shardstudio.planning.cost.forecast import assemble
from shardstudio.planning.cost.graph import Mode, TokenShare, Workload
from shardstudio.planning.cost.profile import Profiles, stack_profiles
from shardstudio.planning.hardware.cards import Card, Host
from shardstudio.planning.plan import Arrangement, Group, HostForecast, MemorySaving, Plan, cards_of
from shardstudio.planning.search.staging import Stager
from shardstudio.planning.strategies import REPLICAS, STAGES, STRATEGIES, Strategy
from shardstudio.settings import Hardware, setting_text
from shardstudio.units import memory_text, seconds_text

_TIE = 1.045  # closer than this, the estimates cannot tell two plans apart
_PLAIN, _WHOLE = Mode(), TokenShare()
_UNTILED = [saving for saving in MemorySaving if saving < MemorySaving.TILED]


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
        self._profiles = stack_profiles(stack, self.dtypes, profiles)
        self._pins = {name: card for name, card in hardware.pin.items() if name in stack.networks}
        self._stagers = functools.cache(self._new_stager)
        self._beyond_host: list[HostForecast] = []  # of plans that only the host cannot hold

    def plan(self) -> Plan:
        """Raises DoesNotFit, saying what is missing and what would fit."""
        if (name := self.hardware.strategy) != "auto":
            return replace(self.named(name), reason=f"The strategy is set to {name}.")
        if reason := self._obstacle(STAGES):
            raise DoesNotFit(reason)
        self._beyond_host = []
        for savings in (_UNTILED, [MemorySaving.TILED]):
            if candidates := [plan for plan in self._auto_candidates(savings) if plan]:
                return self._choose(candidates)
        raise self._shortfall(STAGES, 1, self.host.cards)

    def named(self, name: str) -> Plan:
        strategy, count = STRATEGIES[name], len(self.host.cards)
        if reason := self._obstacle(strategy):
            raise DoesNotFit(reason)
        sizes, self._beyond_host = strategy.group_sizes(self.stack, count), []
        if strategy.splits_tokens:  # a small card streams, rather than being left out
            sizes = sizes[:1]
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

    def on_one_card(self) -> Plan | None:
        """On the fastest card alone, if it fits."""
        return None if self._obstacle(STAGES) else self._first_fit(STAGES, 1, list(MemorySaving))

    def refit(self, loaded: Plan) -> Plan:
        """The forecast for this request on a placement that is already loaded. It may not fit."""
        plan = self._assemble(STRATEGIES[loaded.strategy], loaded.groups, loaded.mode)
        return replace(plan, reason=loaded.reason)

    @property
    def parameters(self) -> Mapping[str, int]:
        """By component."""
        return self._stager(STAGES, 1).footprint.weights.parameters

    def _stager(
        self, strategy: Strategy, ranks: int, mode: Mode = _PLAIN, share: TokenShare = _WHOLE
    ) -> Stager:
        # One process is the same in any strategy.
        return self._stagers(strategy if ranks > 1 else STAGES, ranks, mode, share)

    def _new_stager(self, strategy: Strategy, ranks: int, mode: Mode, share: TokenShare) -> Stager:
        footprint = Footprint(
            self.stack,
            self._profiles,
            self.work,
            self.dtypes,
            self.host,
            self.hardware,
            strategy=strategy,
            ranks=ranks,
            mode=mode,
            share=share,
        )
        return Stager(footprint, self.budgets, self._pins)

    def _rank_stagers(
        self, strategy: Strategy, mode: Mode, shares: Sequence[float]
    ) -> list[Stager]:
        count = len(shares)
        if not strategy.splits_tokens:
            return [self._stager(strategy, count, mode)] * count
        stagers = []
        for rank, part in enumerate(shares):
            neighbours = 2 if 0 < rank < count - 1 else 1
            share = TokenShare(part, is_first=rank == 0, neighbours=neighbours)
            stagers.append(self._stager(strategy, count, mode, share))
        return stagers

    def _shares(self, strategy: Strategy, cards: Sequence[Card]) -> list[float]:
        if not strategy.splits_tokens:
            return [1.0] * len(cards)
        speeds = [self._speed(card) for card in cards]
        return [speed / sum(speeds) for speed in speeds]

    def _speed(self, card: Card) -> float:
        return self._stager(STAGES, 1).footprint.speed(card)

    def _mode(self, strategy: Strategy, size: int, saving: MemorySaving) -> Mode:
        units = self._profiles.denoiser.units
        has_modulation = any(piece.count.modulation for unit in units for piece in unit.pieces)
        is_divided = bool(strategy.divided(self.stack, size))
        # In a batch the cards are busy anyway, and the residuals would only add traffic.
        for_one_picture = self.hardware.prefer == "latency" or self.work.pictures == 1
        in_stages = size > 1 and not strategy.has_ranks
        can_run_beside = bool(self.stack.controlnets) and self.stack.family.has_early_residuals
        return Mode(
            saving >= MemorySaving.MODULATION_ONCE and has_modulation and not is_divided,
            control_beside=in_stages and for_one_picture and can_run_beside,
        )

    def _obstacle(self, strategy: Strategy) -> str | None:
        if reason := strategy.obstacle(self.stack, self.hardware, len(self.host.cards)):
            return reason
        if self.hardware.compile and self.host.backend == "vgpu":
            return f"Virtual GPUs have no compiler. Switch {setting_text('compile')} off."
        return precision.obstacle(self.host, self.hardware.dtype)

    def _ranked(self, by_room: bool = False) -> list[Card]:
        def rank(card: Card) -> tuple[float, ...]:
            # Rounded, so that a desktop's few megabytes do not reorder alike cards.
            room = -float(f"{self.budgets[card.index]:.2g}")
            merits = (room, -self._speed(card)) if by_room else (-self._speed(card), room)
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
        cards, groups, mode = self._ranked(by_room), [], self._mode(strategy, size, saving)
        count = min(strategy.most_groups or most_groups, len(cards) // size)
        for start in range(0, count * size, size):
            if group := self._group(strategy, cards[start : start + size], saving, mode, use_all):
                groups.append(group)
        while len(groups) >= strategy.least_groups:
            if (plan := self._assemble(strategy, groups, mode)).host.fits:
                return self._without_stragglers(strategy, plan)
            self._beyond_host.append(plan.host)
            groups.pop()  # each has processes of its own
        return None

    def _without_stragglers(self, strategy: Strategy, plan: Plan) -> Plan:
        """A slow group may still be on its picture when the others could have drawn it too."""
        speeds = [sum(self._speed(self.host.card(i)) for i in cards_of(g)) for g in plan.groups]
        counts = (n for n in range(strategy.least_groups, len(speeds)) if speeds[n] < speeds[n - 1])
        fewer = (self._assemble(strategy, plan.groups[:n], plan.mode) for n in counts)
        return min([plan, *fewer], key=lambda each: each.batch_seconds)

    def _first_fit(
        self,
        strategy: Strategy,
        size: int,
        savings: Sequence[MemorySaving],
        *,
        use_all: bool = False,
        by_room: bool = False,
    ) -> Plan | None:
        """With the first of the savings at which it fits."""
        most = self.work.pictures
        for saving in savings:
            if plan := self._build(strategy, size, saving, most, use_all=use_all, by_room=by_room):
                return plan
        return None

    def _group(
        self,
        strategy: Strategy,
        cards: Sequence[Card],
        saving: MemorySaving,
        mode: Mode,
        use_all: bool,
    ) -> Group | None:
        if not strategy.has_ranks:
            batch = self.work.pictures > 1 and not self.hardware.compile
            stager = self._stager(strategy, 1, mode)
            found = stager.arrange(cards, saving, use_all=use_all, batch=batch)
            return (found,) if found else None
        shares, ranks = self._shares(strategy, cards), list[Arrangement]()
        stagers = self._rank_stagers(strategy, mode, shares)
        for card, share, stager in zip(cards, shares, stagers, strict=True):
            if not (found := stager.arrange([card], saving)):
                return None
            # What only the first rank runs, the others leave in its file.
            unused = ranks[0].cards.keys() - found.cards.keys() if ranks else set()
            placed = {**found.cards, **dict.fromkeys(unused, card.index)}
            ranks.append(Arrangement(placed, found.home, found.streamed | unused, share))
        return tuple(ranks)

    def _assemble(self, strategy: Strategy, groups: Sequence[Group], mode: Mode) -> Plan:
        stagers = (self._rank_stagers(strategy, mode, [r.share for r in group]) for group in groups)
        footprints = [[stager.footprint for stager in group] for group in stagers]
        plan = assemble(strategy.name, groups, footprints, self.budgets)
        return replace(plan, notes=(*plan.notes, *self._ceiling_notes()))

    def _ceiling_notes(self) -> list[str]:
        return [
            f"GPU {index} has run out of memory, so only {memory_text(ceiling)} of it is planned "
            "for, until you unload the models or apply other settings in the Hardware tab."
            for index, ceiling in sorted(self._ceilings.items())
        ]

    def _auto_candidates(self, savings: Sequence[MemorySaving]) -> Iterator[Plan | None]:
        count, is_batch = len(self.host.cards), self.work.pictures > 1
        for by_room in (False, True) if self._ranked() != self._ranked(by_room=True) else (False,):
            if not self.host.no_collectives:
                yield from self._candidates_with_ranks(savings, by_room)
            if not (fewest := self._on_fewest_cards(savings, by_room)):
                continue
            yield fewest
            # A card that streams may be faster than it would be with a slower one to help it.
            for size in sorted({1, fewest.cards_per_picture}):
                if size < fewest.cards_per_picture:
                    yield self._first_fit(STAGES, size, savings, by_room=by_room)
                if is_batch and not self._obstacle(REPLICAS):
                    yield self._first_fit(REPLICAS, size, savings, by_room=by_room)
            if fewest.cards_per_picture == count:
                continue
            if is_batch and self.hardware.prefer == "throughput":
                yield self._first_fit(STAGES, count, savings)
            elif fewest.cards_per_picture == 1 and self.stack.controlnets:
                yield self._first_fit(STAGES, 2, savings, use_all=True)  # for the ControlNet

    def _on_fewest_cards(self, savings: Sequence[MemorySaving], by_room: bool) -> Plan | None:
        """In stages, with the first of the savings at which any number of cards is enough."""
        count = len(self.host.cards)
        plans = (
            self._build(STAGES, size, saving, 1, by_room=by_room)
            for saving in savings
            for size in ([count] if saving >= MemorySaving.BLOCKS_STREAMED else range(1, count + 1))
        )
        return next(filter(None, plans), None)

    def _candidates_with_ranks(
        self, savings: Sequence[MemorySaving], by_room: bool
    ) -> Iterator[Plan | None]:
        for strategy in STRATEGIES.values():
            if not strategy.has_ranks or self._obstacle(strategy):
                continue
            for size in strategy.group_sizes(self.stack, len(self.host.cards)):
                cards = self._ranked(by_room)[:size]
                is_known = by_room and set(cards) == set(self._ranked()[:size])
                if not is_known and strategy.may_pay(self.work, self.host, cards):
                    yield self._first_fit(strategy, size, savings, by_room=by_room)

    def _choose(self, candidates: list[Plan]) -> Plan:
        prefer = self.hardware.prefer
        best = min(plan.seconds(prefer) for plan in candidates)
        close = (plan for plan in candidates if plan.seconds(prefer) <= best * _TIE)
        # A plan stays loaded, so what it gives for further pictures counts too.
        chosen = min(close, key=lambda p: (p.cards_per_picture, len(p.groups[0]), p.batch_seconds))
        goal = "one picture soonest" if prefer == "latency" else "most pictures"
        cards = chosen.cards_per_picture
        reason = (
            f"Best for {goal}: an estimated {seconds_text(chosen.seconds(prefer))} a picture, "
            f"on {cards} {'GPUs' if cards > 1 else 'GPU'} each."
        )
        if cards * len(chosen.groups) < len(self.host.cards):
            reason += " More would not help."
        return replace(chosen, reason=reason)

    def _shortfall(self, strategy: Strategy, ranks: int, cards: Sequence[Card]) -> DoesNotFit:
        if self._beyond_host:
            return notes.host_shortfall(self._beyond_host, self.hardware)
        work, mode = self.work, self._mode(strategy, len(cards), MemorySaving.TILED)
        shares = self._shares(strategy, self._ranked()[:ranks])
        rank = self._ranked().index(cards[0]) if ranks > 1 else 0
        footprint = self._rank_stagers(strategy, mode, shares)[rank].footprint

        def fits_with(extra_bytes: int) -> bool:
            budgets = {index: budget + extra_bytes for index, budget in self.budgets.items()}
            return Stager(footprint, budgets, self._pins).can_fit(cards)

        def fits_at(width: int) -> bool:
            smaller = replace(work, width=width, height=height_at(width))
            planner = Planner(
                self.stack, smaller, self.host, self.hardware, self._source, self._ceilings
            )
            return planner._rank_stagers(strategy, mode, shares)[rank].can_fit(cards)

        def height_at(width: int) -> int:
            return max(1, round(width * work.height / work.width / multiple)) * multiple

        multiple, grain = self.stack.size_multiple, 2**16
        missing = grain * bisect.bisect_left(range(2**24), True, key=lambda n: fits_with(n * grain))
        widths = range(max(16, multiple), work.width, multiple)
        fitting = bisect.bisect_left(widths, True, key=lambda width: not fits_at(width))
        advice = f"No size fits. {notes.ways_to_more_room(self.hardware)}"
        if fitting:
            width = widths[fitting - 1]
            advice = (
                f"The largest size of this shape that fits is {width}x{height_at(width)}, so "
                "choose that or a smaller one."
            )
        where = f" on GPU {cards[0].index}" if ranks > 1 else ""
        if len(cards) > 1:
            where = " on each GPU"
        return DoesNotFit(
            f"The size {work.width}x{work.height} does not fit, even with the weights streamed "
            f"from host memory: {memory_text(missing)} is missing{where}. "
            + " ".join([advice, *self._ceiling_notes()])
        )
