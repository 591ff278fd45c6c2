"""The time that one group will take, by estimate."""

from collections.abc import Mapping

from app.planning.cards import Host
from app.planning.footprint import Footprint
from app.planning.plan import Arrangement, Group, cards_of

# A step cannot be faster than Python can issue it.
_HOST_SECONDS_PER_STEP = 0.055
_EXCHANGE_SECONDS = 30e-6
_ONCE_EFFICIENCY = 0.5  # of text encoding and the VAE, against denoising


def streaming_seconds(
    footprint: Footprint, rank: Arrangement, host: Host, *, blocks: bool
) -> float:
    """For the denoiser's blocks, or for the text encoders, each over its own card's link."""
    if not rank.streamed:
        return 0.0
    speeds = {card.index: card.host_bytes_per_second for card in host.cards}
    return sum(
        footprint.streamed_bytes(piece) / speeds[rank.cards[piece.name]]
        for piece in footprint.pieces
        if piece.name in rank.streamed and piece.is_block == blocks
    )


def group_seconds(
    footprint: Footprint,
    group: Group,
    host: Host,
    flops: Mapping[int, float],
    exchange_seconds: float,
    most_in_flight: int,
) -> tuple[float, float]:
    """For one picture alone, and per picture of a long batch."""

    def streaming(blocks: bool) -> float:
        return max(streaming_seconds(footprint, rank, host, blocks=blocks) for rank in group)

    speeds = {card.index: card.flops for card in host.cards}
    busy = [flops[card] / speeds[card] for card in cards_of(group)]
    step = max(sum(busy) if len(group) == 1 else max(busy), _HOST_SECONDS_PER_STEP)
    step += exchange_seconds + streaming(blocks=True)
    step += footprint.step.exchanges * _EXCHANGE_SECONDS * (len(group) > 1)
    once = streaming(blocks=False)
    for unit in (*footprint.text, footprint.vae):
        once += unit.flops / speeds[group[0].cards[unit.pieces[0].name]] / _ONCE_EFFICIENCY
    steps = footprint.work.steps
    overlapped = max(step / most_in_flight, max(busy), _HOST_SECONDS_PER_STEP)
    return steps * step + once, steps * overlapped + once
