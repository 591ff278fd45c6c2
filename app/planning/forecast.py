"""The memory and traffic that an arrangement will take, put together as a Plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from app.planning import host_memory, timing
from app.planning.cards import Host
from app.planning.footprint import Footprint
from app.planning.plan import (
    Arrangement,
    Crossing,
    GpuForecast,
    Group,
    HostForecast,
    MemorySaving,
    Plan,
    cards_of,
)
from app.units import memory_text, seconds_text

Stages = list[tuple[tuple[int, int], int]]  # (segment, card), in the order that they run


@dataclass(frozen=True)
class Needs:
    """One card's. A pool is a picture's tensors with the workspaces and gaps that go with them."""

    component_bytes: Mapping[str, int] = field(default_factory=dict)
    working_bytes: int = 0
    pool_bytes: int = 0
    waiting_bytes: int = 0  # the tensors of a picture that waits for the card
    waiting_pool_bytes: int = 0
    segment: tuple[int, int] = (0, 0)  # the units of a step that the card runs

    @property
    def one_picture_bytes(self) -> int:
        return sum(self.component_bytes.values()) + self.pool_bytes


def card_needs(
    footprint: Footprint, arrangement: Arrangement, card: int, tiled: bool, decodes: bool = True
) -> Needs:
    cards, streamed, units = arrangement.cards, arrangement.streamed, footprint.step.units
    here = [piece for piece in footprint.pieces if cards.get(piece.name) == card]
    weights: Counter[str] = Counter()
    for piece in here:
        if piece.name not in streamed:
            weights[piece.component] += footprint.stored_bytes(piece)
    mine = [index for index, unit in enumerate(units) if cards[unit.pieces[0].name] == card]
    segment = (mine[0], mine[-1] + 1) if mine else (0, 0)
    denoising = int(footprint.segments.denoising_bytes[segment])
    stepping = denoising
    for index in mine if streamed else ():
        held = int(footprint.segments.unit_bytes[footprint.segments.rows[segment], index])
        stepping = max(
            stepping, held + footprint.largest_streamed_bytes(units[index].pieces, streamed)
        )
    phases = [(stepping, footprint.step.convolution_bytes)] if mine else []
    waiting = denoising
    if text := [piece for piece in here if piece.component in footprint.stack.text_encoders]:
        phases.append(
            (footprint.text_working_bytes + footprint.largest_streamed_bytes(text, streamed), 0)
        )
        waiting = max(waiting, footprint.text_working_bytes)
    # Each picture has its own stream, and so its own pool, which stays as large as it has been.
    # The VAE's share counts once: pictures take turns, and at its limit the allocator frees it.
    pools = [footprint.pool_bytes(*phase, first=False) for phase in phases]
    if any(piece.component == "vae" for piece in here):
        waiting = max(waiting, footprint.vae_input_bytes)
        pools.append(footprint.pool_bytes(footprint.vae_input_bytes, first=False))
        working = footprint.encoding_bytes(tiled)
        if decodes:
            resting = int(footprint.segments.resting_bytes[segment])
            working = max(working, resting + footprint.decoding_bytes(tiled))
        phases.append((working, footprint.vae_convolution_bytes(tiled, decodes)))
    return Needs(
        dict(weights),
        working_bytes=max((tensors for tensors, _ in phases), default=0),
        pool_bytes=max((footprint.pool_bytes(*phase) for phase in phases), default=0),
        waiting_bytes=waiting,
        waiting_pool_bytes=max(pools, default=0),
        segment=segment,
    )


def assemble(
    strategy: str,
    groups: Sequence[Group],
    footprint: Footprint,
    host: Host,
    budgets: Mapping[int, int],
    *,
    one_at_a_time: bool,
) -> Plan:
    """The Plan for given arrangements. The VAE is tiled only if they do not fit otherwise."""
    for tiled in (False, True):
        needs = {
            card: card_needs(footprint, rank, card, tiled, decodes=rank is group[0])
            for group in groups
            for rank in group
            for card in set(rank.cards.values())
        }
        if all(need.one_picture_bytes <= budgets[card] for card, need in needs.items()):
            break
    streamed = {name for group in groups for name in group[0].streamed}
    saving = (
        MemorySaving.TEXT_STREAMED
        if streamed
        else MemorySaving.TILED
        if tiled
        else MemorySaving.RESIDENT
    )
    if any(piece.is_block and piece.name in streamed for piece in footprint.pieces):
        saving = MemorySaving.BLOCKS_STREAMED

    stages = [
        sorted((needs[c].segment, c) for c in set(g[0].cards.values()) if needs[c].segment[1])
        for g in groups
    ]
    # One more than the stages, so that a card has a picture waiting when it finishes another.
    depth = min(map(len, stages))
    most_in_flight = 1 if one_at_a_time or depth == 1 else depth + 1
    for card, need in needs.items():
        if need.waiting_pool_bytes:
            spare = max(0, budgets[card] - need.one_picture_bytes)
            most_in_flight = min(most_in_flight, 1 + spare // need.waiting_pool_bytes)
    in_flight = min(most_in_flight, -(-footprint.work.pictures // len(groups)))
    gpus = [
        _gpu(footprint, card.index, budgets[card.index], needs.get(card.index, Needs()), in_flight)
        for card in host.cards
    ]

    units, incoming = footprint.step.units, footprint.segments.incoming_bytes
    crossings = tuple(
        Crossing(units[segment[0]].pieces[0].name, source, target, int(incoming[segment]))
        for (_, source), (segment, target) in zip(stages[0], stages[0][1:], strict=False)
    )
    flops = {gpu.index: gpu.flops for gpu in gpus}
    traffic = [_traffic(footprint, *pair, host) for pair in zip(groups, stages, strict=True)]
    timings = [
        timing.group_seconds(footprint, group, host, flops, seconds, most_in_flight)
        for group, (_, seconds) in zip(groups, traffic, strict=True)
    ]
    ranks = [rank for group in groups for rank in group]
    memory = host_memory.forecast(footprint, ranks, host, gpus, in_flight)
    return Plan(
        strategy,
        tuple(groups),
        tuple(footprint.pieces),
        footprint.dtypes,
        footprint.divided,
        saving,
        tiled,
        most_in_flight,
        tuple(gpus),
        memory,
        crossings,
        traffic_bytes=traffic[0][0],
        picture_seconds=timings[0][0],
        batch_seconds=1 / sum(1 / batch for _, batch in timings),
        notes=_notes(footprint, groups[0][0], tiled, host, memory),
    )


def _gpu(footprint: Footprint, index: int, budget: int, need: Needs, in_flight: int) -> GpuForecast:
    weights, waiting = sum(need.component_bytes.values()), in_flight - 1
    peak = weights + need.working_bytes + waiting * need.waiting_bytes
    needed = need.one_picture_bytes + waiting * need.waiting_pool_bytes
    flops = sum(unit.flops for unit in footprint.step.units[slice(*need.segment)])
    return GpuForecast(
        index,
        budget,
        need.component_bytes,
        need.working_bytes,
        need.waiting_bytes,
        peak,
        flops,
        workspace_bytes=needed - peak,
    )


def _traffic(footprint: Footprint, group: Group, stages: Stages, host: Host) -> tuple[int, float]:
    """The bytes between a group's cards in a step, and the seconds that they take."""
    if (ranks := len(group)) > 1:
        size = int(footprint.step.exchanged_bytes * 2 * (ranks - 1))
        return size, size / ranks / host.collective_speed(cards_of(group))
    size, seconds = 0, 0.0
    for position, (segment, card) in enumerate(stages):
        incoming = int(footprint.segments.incoming_bytes[segment])
        source = stages[position - 1][1]  # the first card gets the prediction from the last
        size, seconds = size + incoming, seconds + incoming / host.link_speed(source, card)
    return size, seconds


def _notes(
    footprint: Footprint, rank: Arrangement, tiled: bool, host: Host, memory: HostForecast
) -> tuple[str, ...]:
    notes = []
    if tiled:
        notes.append(
            "The VAE works in tiles, which is a little slower and changes the picture slightly."
        )
    for blocks, what, when in (
        (False, "The text encoders", "each new prompt"),
        (True, "Some denoiser blocks", "each step"),
    ):
        pieces = (p for p in footprint.pieces if p.name in rank.streamed and p.is_block == blocks)
        if size := sum(map(footprint.streamed_bytes, pieces)):
            seconds = timing.streaming_seconds(footprint, rank, host, blocks=blocks)
            notes.append(
                f"{what} ({memory_text(size)}) stay in host memory and stream through a GPU, "
                f"which adds an estimated {seconds_text(seconds)} to {when}."
            )
            if blocks and not footprint.storage.is_converted:
                notes.append("fp8 storage (--fp8) would stream less, but changes the picture.")
    if memory.fits and memory.available_bytes and memory.total_bytes > memory.available_bytes:
        notes.append(
            f"The plan wants {memory_text(memory.total_bytes)} of host memory and "
            f"{memory_text(memory.available_bytes)} is available, so streamed weights will be "
            "read from the disk again and again, which is much slower."
        )
    if footprint.storage.note:
        notes.append(footprint.storage.note)
    return tuple(notes)
