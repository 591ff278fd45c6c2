"""Whether a measurement can be a card's own. One that was taken beside a game is far lower."""

from shardstudio.planning.hardware.cards import Card
from shardstudio.planning.hardware.known_cards import with_usual_speeds

_MOST_OFF = 3  # times a known model's figure, either way. A power limit costs less than that.
# In a second, from a small laptop's card to well beyond today's best.
_FLOPS, _MEMORY_BYTES = (0.5e12, 1e16), (2e10, 5e13)
_LINK_BYTES = 1e8, 5e12  # one lane of PCIe 1 gives about 2e8
_CORRECTION = 0.2, 5.0


def are_card_speeds(card: Card) -> bool:
    usual, rates = with_usual_speeds(card), _rates(card)
    bounds = [_FLOPS] * (len(rates) - 1) + [_MEMORY_BYTES]
    if usual:
        bounds = [(rate / _MOST_OFF, rate * _MOST_OFF) for rate in _rates(usual)]
    links = card.host_bytes_per_second, card.pinned_bytes_per_second
    return all(map(_is_within, rates, bounds)) and all(map(is_link_speed, links))


def is_link_speed(bytes_per_second: float) -> bool:
    return _is_within(bytes_per_second, _LINK_BYTES)


def is_correction(ratio: float) -> bool:
    """Of a real step's time to its estimate."""
    return _is_within(ratio, _CORRECTION)


def _rates(card: Card) -> list[float]:
    int8 = [card.int8_flops] if card.multiplies_in_int8 else []
    products = card.flops, card.attention_flops("float16"), card.product_flops("float32")
    return [*products, *int8, card.memory_bytes_per_second]


def _is_within(value: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] <= value <= bounds[1]
