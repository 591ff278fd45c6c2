"""Makes a Plan for a request: that of the strategy which is named, or the best one."""

from collections.abc import Mapping
from dataclasses import replace

from shardstudio.checkpoints import Stack
from shardstudio.errors import DoesNotFit
from shardstudio.planning.cost.graph import Workload
from shardstudio.planning.cost.profile import Profiles
from shardstudio.planning.hardware.cards import Host
from shardstudio.planning.plan import MemorySaving, Plan, cards_of
from shardstudio.planning.search import auto
from shardstudio.planning.search.builder import Builder
from shardstudio.planning.strategies import STAGES, STRATEGIES, Strategy
from shardstudio.settings import Hardware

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
        if work.tiles > 1:  # the picture is ready when its last tile is
            hardware = replace(hardware, prefer="throughput")
        self.stack, self.work, self.hardware = stack, work, hardware
        self.host = host = host.selected(hardware)
        budgets = {card.index: host.budget_bytes(card, hardware) for card in host.cards}
        ceilings = {
            i: size for i, size in (ceiling_bytes or {}).items() if size < budgets.get(i, 0)
        }
        self.budgets = budgets | ceilings
        pins = {name: card for name, card in hardware.pin.items() if name in stack.networks}
        self._all = Builder(
            stack, work, host, hardware, profiles, self.budgets, ceilings, host.cards, pins
        )
        # For the plans that leave out the cards without bfloat16, if that changes anything.
        self._newer: Builder | None = None
        newer = [card for card in host.cards if card.has_bfloat16]
        holds_pins = all(host.card(index).has_bfloat16 for index in pins.values())
        if holds_pins and 0 < len(newer) < len(host.cards):
            builder = replace(self._all, cards=newer)
            if builder.dtypes != self._all.dtypes or hardware.dtype == "bfloat16":
                self._newer = builder

    def instead(
        self,
        *,
        stack: Stack | None = None,
        hardware: Hardware | None = None,
        host: Host | None = None,
        work: Workload | None = None,
    ) -> "Planner":
        stack, hardware, own = stack or self.stack, hardware or self.hardware, self._all
        work = work or self.work
        return Planner(stack, work, host or self.host, hardware, own.profiles, own.ceilings)

    def plan(self) -> Plan:
        """Raises DoesNotFit, saying what is missing and what would fit."""
        if (name := self.hardware.strategy) != "auto":
            return replace(self.named(name), reason=f"The strategy is set to {name}.")
        builders = [b for b in (self._newer, self._all) if b and not b.obstacle(STAGES)]
        if not builders:
            raise DoesNotFit(self._all.obstacle(STAGES))
        for builder in builders:
            builder.beyond_host = []
        for savings in (_UNTILED, [MemorySaving.TILED]):
            plans = [
                plan
                for builder in builders
                for plan in auto.candidates(builder, savings)
                if self._builder_of(plan) is builder
            ]
            if plans:
                return auto.choice(plans, self.hardware.prefer, len(self.host.cards))
        raise builders[-1].shortfall(STAGES, 1, builders[-1].cards)

    def named(self, name: str) -> Plan:
        plan = _named(self._all, STRATEGIES[name])
        builder = self._builder_of(plan)
        return plan if builder is self._all else _named(builder, STRATEGIES[name])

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
        """On the fastest card alone, whatever is pinned, if it fits."""
        builder = self._all
        if self._newer and (builder.fastest.has_bfloat16 or builder.obstacle(STAGES)):
            builder = self._newer
        builder = replace(builder, pins={}) if builder.pins else builder
        return None if builder.obstacle(STAGES) else builder.first_fit(STAGES, 1, [*MemorySaving])

    def refit(self, loaded: Plan) -> Plan:
        """The forecast for this request on a placement that is already loaded. It may not fit."""
        builder, strategy = self._builder_of(loaded), STRATEGIES[loaded.strategy]
        plan = builder.assemble(strategy, loaded.groups, loaded.mode, loaded.transport)
        return replace(plan, reason=loaded.reason)

    @property
    def parameters(self) -> Mapping[str, int]:
        """By component."""
        return self._all.parameters

    def _builder_of(self, plan: Plan) -> Builder:
        used = (self.host.card(index) for group in plan.groups for index in cards_of(group))
        return self._newer if self._newer and all(c.has_bfloat16 for c in used) else self._all


def _named(builder: Builder, strategy: Strategy) -> Plan:
    if reason := builder.obstacle(strategy):
        raise DoesNotFit(reason)
    count = len(builder.cards)
    sizes, builder.beyond_host = strategy.group_sizes(builder.stack, count), []
    if strategy.splits_tokens:  # a small card streams, rather than being left out
        sizes = sizes[:1]
    for saving in MemorySaving:
        for size in sizes:
            if plan := builder.build(strategy, size, saving, count, use_all=size == count):
                return plan
    cards = builder.ranked()[: max(sizes)]
    if not strategy.has_ranks:
        raise builder.shortfall(strategy, 1, cards)
    smallest = min(cards, key=lambda card: builder.budgets[card.index])
    raise builder.shortfall(strategy, len(cards), [smallest])
