"""The time that one group will take, by estimate. docs/speed.md describes the model."""

import heapq
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shardstudio.planning.cost.footprint import Footprint
from shardstudio.planning.cost.graph import Piece, Unit
from shardstudio.planning.cost.step import GATHERS, HEAD_GROUPS
from shardstudio.planning.cost.weights import SLOTS
from shardstudio.planning.hardware.cards import Card
from shardstudio.planning.plan import Arrangement, Group, HostForecast, cards_of

_HOST_SECONDS_PER_STEP = 0.055  # a step cannot be faster than Python can issue it
_EXCHANGE_SECONDS = 30e-6  # the latency of one collective
_DISK_BYTES_PER_SECOND = 2e9
# First-block caching skips about this many times its threshold of the steps, up to a limit.
_SKIPS_PER_THRESHOLD, _MOST_SKIPPED = 4, 0.7
_NEVER_SKIPPED = 3  # the first steps differ too much


class Timing(NamedTuple):
    step_seconds: float  # of a step that runs in full
    picture_seconds: float  # for one picture alone, with a new prompt
    further_seconds: float  # for each further picture of a batch, with the same prompt
    uncorrected_step_seconds: float | None  # None if Python sets the pace, and not the cards


class _Exchange(NamedTuple):
    """Of keys and values, in a step."""

    seconds: float = 0  # on a card's inbound link
    lead: float = 0  # before anything arrives


_NO_EXCHANGE = _Exchange()


def group_timing(
    footprints: Sequence[Footprint],
    group: Group,
    memory: HostForecast,
    strategy: str,
    exchange_seconds: float,
    most_drawing: int,
    *,
    in_threads: bool,
) -> Timing:
    """``exchange_seconds`` is a step's traffic between the cards, if none of it were hidden."""
    first, ranks = footprints[0], list(zip(footprints, group, strict=True))
    on_cards, busy = _step_seconds(ranks, exchange_seconds, in_threads)
    # The exchanges of split tokens need about as many launches as the model does.
    launching = _HOST_SECONDS_PER_STEP * (2 if first.strategy.splits_tokens else 1)
    launching *= len(ranks) if in_threads else 1  # they share the interpreter
    alone = max(on_cards, launching)
    missing_bytes = max(0, memory.total_bytes - (memory.available_bytes or memory.total_bytes))
    once_bytes = memory.cache_bytes - memory.step_cache_bytes
    alone += max(0, missing_bytes - once_bytes) / _DISK_BYTES_PER_SECOND
    correction = first.host.correction((first.stack.family.name, strategy, cards_of(group)))

    prompt = max(prompt_seconds(*rank) for rank in ranks)
    prompt += min(missing_bytes, once_bytes) / _DISK_BYTES_PER_SECOND
    vae = {}  # by card
    for footprint, rank in ranks:
        card = _card_of(footprint.vae, footprint, rank)
        vae[card.index] = footprint.seconds(footprint.vae, card)
    steps = correction * _full_steps(first)
    drawing = steps * alone + max(vae.values())
    busiest = max(steps * seconds + vae.get(card, 0) for card, seconds in busy.items())
    in_a_batch = max(drawing / most_drawing, busiest, steps * launching)
    return Timing(
        correction * alone, drawing + prompt, in_a_batch, alone if on_cards > launching else None
    )


def batch_seconds(timings: Sequence[Timing], pictures: int) -> float:
    """For each of so many pictures, or of a long batch if only one is asked for.

    As in the engine, a picture goes to the group that is free first, however slow that is.
    """
    if pictures == 1:
        return 1 / sum(1 / each.further_seconds for each in timings)
    ends = [(each.picture_seconds, each.further_seconds) for each in timings[:pictures]]
    heapq.heapify(ends)
    for _ in range(pictures - len(ends)):
        end, further = ends[0]
        heapq.heapreplace(ends, (end + further, further))
    return max(ends)[0] / pictures


def _step_seconds(
    ranks: Sequence[tuple[Footprint, Arrangement]], exchange_seconds: float, in_threads: bool
) -> tuple[float, dict[int, float]]:
    """For one picture alone, and what each card spends on a step when it never waits."""
    first, arrangement = ranks[0]
    if len(ranks) == 1:
        cards = [first.host.card(index) for index in set(arrangement.cards.values())]
        busy = {card.index: _card_seconds(first, arrangement, card) for card in cards}
        others = {index: sum(busy.values()) - own for index, own in busy.items()}
        alone = sum(_card_seconds(first, arrangement, c, idle=others[c.index]) for c in cards)
        alone += exchange_seconds - _control_overlap(first, arrangement, exchange_seconds)
        return alone, busy
    waited = exchange_seconds + first.step.exchanges * _EXCHANGE_SECONDS
    overlapped = waited if first.strategy.splits_tokens else 0
    # Between threads, the first part must reach the host before it can go on.
    exchange = _Exchange(overlapped, lead=overlapped / GATHERS if in_threads else 0)
    alone = max(
        _card_seconds(footprint, rank, first.host.card(rank.home), exchange=exchange)
        for footprint, rank in ranks
    )
    alone += waited - overlapped
    return alone, {rank.home: alone for _, rank in ranks}


def _card_seconds(
    footprint: Footprint,
    rank: Arrangement,
    card: Card,
    *,
    idle: float = 0,
    exchange: _Exchange = _NO_EXCHANGE,
) -> float:
    """Its part of a step. Between two steps it is idle for so long, and can prefetch."""
    units = [u for u in footprint.step.units if u.flops and rank.cards[u.name] == card.index]
    calls = sum(unit.calls for unit in units)
    costs = []
    for unit in units:
        seconds = footprint.seconds(unit, card)
        blocks = [piece for piece in unit.pieces if piece.is_block]
        if exchange.seconds:
            overlap = footprint.stack.family.exchange_overlap[blocks[-1].paths[0].partition(".")[0]]
            attending = footprint.attention_seconds(unit, card)
            arriving, lead = (each * unit.calls / calls for each in exchange)
            late = lead - overlap * (seconds - attending)
            # It waits for the first group of heads, or for the last while it attends to the others.
            for_last = arriving - attending * (HEAD_GROUPS - 1) / HEAD_GROUPS
            seconds += max(0, late + max(arriving / HEAD_GROUPS, for_last))
        costs += [
            _block_costs(footprint, rank, card, block, unit.calls, seconds / len(blocks))
            for block in blocks
        ]
    # Streamed weights and the exchange share the card's inbound link.
    on_link = exchange.seconds + sum(sending for _, sending in costs)
    return max(_with_prefetching(costs, idle), on_link - idle)


def _block_costs(
    footprint: Footprint, rank: Arrangement, card: Card, block: Piece, calls: int, seconds: float
) -> tuple[float, float]:
    """Its seconds to compute, with what its weights add to those given, and to arrive."""
    streamed, weights = block.name in rank.streamed, footprint.weights
    casting_bytes = calls * weights.call_traffic_bytes(block, streamed, card)
    seconds += casting_bytes / card.memory_bytes_per_second
    sending = calls * weights.streamed_bytes(block) / card.host_bytes_per_second
    if streamed and weights.is_narrowed_on_arrival(block):
        seconds += sending  # its casts hold up the transfer
    return seconds, sending if streamed else 0


def _with_prefetching(costs: Sequence[tuple[float, float]], idle: float) -> float:
    """Plays a few steps through. Each unit has its seconds to compute, and to arrive."""
    now = link = start = 0.0
    vacated = deque([0.0] * SLOTS)
    for _ in range(3 if any(sending for _, sending in costs) else 1):
        now = start = now + idle
        for computing, sending in costs:
            if sending:
                link = max(link, vacated.popleft()) + sending
                now = max(now, link)
                vacated.append(now + computing)
            now += computing
    return now - start


def _control_overlap(footprint: Footprint, rank: Arrangement, exchange_seconds: float) -> float:
    """The seconds for which the last control runs beside the transformer's first blocks."""
    if not footprint.mode.control_beside:
        return 0.0

    def seconds(unit: Unit) -> float:
        return footprint.seconds(unit, _card_of(unit, footprint, rank))

    units, last_net = footprint.step.units, footprint.stack.controlnets[-1]
    at_home = [unit for unit in units if rank.cards[unit.name] == rank.home]
    control = [unit for unit in units if unit.component == last_net and unit.calls]
    if not control or any(unit.component != footprint.stack.denoiser for unit in at_home):
        return 0.0
    # The states that cross a cut are waited for, and the residuals are not.
    residuals = exchange_seconds * len(control) / (len(control) + 1)
    return min(sum(seconds(u) / u.calls for u in control), sum(map(seconds, at_home))) + residuals


def prompt_seconds(footprint: Footprint, rank: Arrangement) -> float:
    """For the text encoders, and for the modulation layers."""
    text = modulation = 0.0
    for unit in footprint.text:
        card = _card_of(unit, footprint, rank)
        streamed = sum(
            footprint.weights.streamed_bytes(p) for p in unit.pieces if p.name in rank.streamed
        )
        text += max(footprint.seconds(unit, card), streamed / card.host_bytes_per_second)
    for unit in footprint.step.units if footprint.mode.modulation_once else ():
        card = _card_of(unit, footprint, rank)
        file_bytes = sum(map(footprint.weights.modulation_file_bytes, unit.pieces))
        read_bytes = footprint.work.steps * footprint.weights.modulation_bytes(unit)
        seconds = file_bytes / card.host_bytes_per_second, read_bytes / card.memory_bytes_per_second
        modulation += max(seconds) / footprint.ranks if unit.calls else 0
    return text + modulation


def streaming_delay(footprint: Footprint, rank: Arrangement) -> float:
    """What its streamed blocks add to a step, beyond what prefetching hides."""
    resident = Arrangement(rank.cards, rank.home)
    cards = [footprint.host.card(index) for index in set(rank.cards.values())]
    return sum(
        _card_seconds(footprint, rank, card) - _card_seconds(footprint, resident, card)
        for card in cards
    )


def _card_of(unit: Unit, footprint: Footprint, rank: Arrangement) -> Card:
    return footprint.host.card(rank.cards[unit.name])


def _full_steps(footprint: Footprint) -> float:
    """A skipped step still runs the ControlNets and the first block."""
    steps, units = footprint.work.steps, footprint.step.units
    skipped = min(_MOST_SKIPPED, _SKIPS_PER_THRESHOLD * footprint.cache_threshold)
    later = [unit.flops for unit in units if unit.component == footprint.stack.denoiser][1:]
    saved = sum(later) / sum(unit.flops for unit in units)
    steps_saved = saved * skipped * max(0, steps - _NEVER_SKIPPED)
    return steps - steps_saved + footprint.step.first_step_weight - 1
