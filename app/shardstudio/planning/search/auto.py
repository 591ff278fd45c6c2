"""The plans that ``auto`` weighs, and its choice among them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardstudio.planning.plan import MemorySaving, Plan
from shardstudio.planning.search.builder import TIE, Builder
from shardstudio.planning.strategies import REPLICAS, STAGES, STRATEGIES
from shardstudio.units import seconds_text

Savings = Sequence[MemorySaving]


def candidates(builder: Builder, savings: Savings) -> list[Plan]:
    plans: list[Plan | None] = []
    differs = builder.ranked() != builder.ranked(by_room=True)
    for by_room in (False, True) if differs else (False,):
        plans += _with_ranks(builder, savings, by_room)
        plans += _in_stages(builder, savings, by_room)
    alone = (plan for plan in plans if plan and plan.cards_per_picture == 1)
    if len(builder.cards) > 1 and next((plan.saving for plan in alone), True):
        plans += _with_a_helper(builder, savings)
    return [plan for plan in plans if plan]


def _with_ranks(builder: Builder, savings: Savings, by_room: bool) -> Iterator[Plan | None]:
    for strategy in STRATEGIES.values():
        if not strategy.has_ranks or builder.obstacle(strategy):
            continue
        for size in strategy.group_sizes(builder.stack, len(builder.cards)):
            cards = builder.ranked(by_room)[:size]
            is_known = by_room and set(cards) == set(builder.ranked()[:size])
            if not is_known and strategy.may_pay(builder.work, builder.host, cards):
                yield builder.first_fit(strategy, size, savings, by_room=by_room)


def _in_stages(builder: Builder, savings: Savings, by_room: bool) -> Iterator[Plan | None]:
    count, is_batch = len(builder.cards), builder.work.pictures > 1
    if not (fewest := _on_fewest_cards(builder, savings, by_room)):
        return
    yield fewest
    # A card that streams may be faster than it would be with a slower one to help it.
    for size in sorted({1, fewest.cards_per_picture}):
        if size < fewest.cards_per_picture:
            yield builder.first_fit(STAGES, size, savings, by_room=by_room)
        if is_batch and not builder.obstacle(REPLICAS):
            yield builder.first_fit(REPLICAS, size, savings, by_room=by_room)
    if fewest.cards_per_picture == count:
        return
    if is_batch and builder.hardware.prefer == "throughput":
        yield builder.first_fit(STAGES, count, savings)
    elif fewest.cards_per_picture == 1 and builder.stack.controlnets:
        yield builder.first_fit(STAGES, 2, savings, use_all=True)  # for the ControlNet


def _on_fewest_cards(builder: Builder, savings: Savings, by_room: bool) -> Plan | None:
    """In stages, with the first of the savings at which any number of cards is enough."""
    count = len(builder.cards)
    plans = (
        builder.build(STAGES, size, saving, 1, by_room=by_room)
        for saving in savings
        for size in ([count] if saving >= MemorySaving.BLOCKS_STREAMED else range(1, count + 1))
    )
    return next(filter(None, plans), None)


def _with_a_helper(builder: Builder, savings: Savings) -> Iterator[Plan | None]:
    """For a job that one card could run only by streaming something."""
    for takes_vae in (False, True):
        plan = builder.with_helper(savings, takes_vae=takes_vae, keeps_text=True)
        yield plan or builder.with_helper(savings, takes_vae=takes_vae, keeps_text=False)
        if plan and not plan.saving:
            return


def choice(plans: Sequence[Plan], prefer: str, cards: int) -> Plan:
    """``cards`` is how many there are to use."""
    best = min(plan.seconds(prefer) for plan in plans)
    alone = [p.seconds(prefer) for p in plans if p.cards_per_picture == 1 and len(p.groups) == 1]
    close = (plan for plan in plans if plan.seconds(prefer) <= min([best * TIE, *alone]))

    def simplicity(plan: Plan) -> tuple[float, ...]:
        # A plan stays loaded, so what it gives for further pictures counts too.
        further = float(f"{plan.batch_seconds:.3g}")
        stepping = sum(1 for gpu in plan.gpus if gpu.flops) // len(plan.groups)
        return stepping, len(plan.groups[0]), further, plan.picture_seconds, plan.cards_per_picture

    chosen = min(close, key=simplicity)
    goal = "one picture soonest" if prefer == "latency" else "most pictures"
    each = chosen.cards_per_picture
    reason = (
        f"Best for {goal}: an estimated {seconds_text(chosen.seconds(prefer))} a picture, "
        f"on {each} {'GPUs' if each > 1 else 'GPU'}{' each' if len(chosen.groups) > 1 else ''}."
    )
    if each * len(chosen.groups) < cards:
        reason += " More would not help."
    return replace(chosen, reason=reason)
