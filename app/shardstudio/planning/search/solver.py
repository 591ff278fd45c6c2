"""Cuts a chain of units into consecutive segments, one for each card in a given order.

Among the cuts that fit, it finds exactly the one with the least time on the busiest card, and
then the least traffic. Text units fill the room left over, also in order, and one card takes
the VAE.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_NO_ROOM = -(2**60)


@dataclass(frozen=True)
class Slot:
    """One card. Entry [i, j] is for running units i to j - 1; [i, i] is running none."""

    seconds: np.ndarray
    # Bytes left for text units, without and with the VAE; negative if the segment cannot go here.
    room_bytes: tuple[np.ndarray, np.ndarray]


class Cut(NamedTuple):
    unit_ends: tuple[int, ...]
    text_ends: tuple[int, ...]
    vae_slot: int
    traffic_bytes: int
    busiest_seconds: float = 0.0


def is_feasible(slots: Sequence[Slot], text_bytes: Sequence[int]) -> bool:
    return _has_cut(slots, np.cumsum([0, *text_bytes]), np.inf)


def best_cut(
    slots: Sequence[Slot],
    text_bytes: Sequence[int],
    incoming_bytes: np.ndarray,
    most_seconds: float = np.inf,
) -> Cut | None:
    """None if no cut keeps each card within ``most_seconds``."""
    text = np.cumsum([0, *text_bytes])
    if not _has_cut(slots, text, most_seconds):
        return None
    limits = np.unique(np.concatenate([slot.seconds[slot.room_bytes[0] >= 0] for slot in slots]))
    last = int(np.searchsorted(limits, most_seconds, side="right")) - 1
    least = bisect.bisect_left(range(last), True, key=lambda n: _has_cut(slots, text, limits[n]))
    limit = limits[least] * (1 + 1e-9)  # sums of the same times differ in their last bits
    cut = _least_traffic(slots, text, incoming_bytes, limit)
    return cut._replace(busiest_seconds=float(limits[least]))


def _has_cut(slots: Sequence[Slot], text: np.ndarray, limit: float) -> bool:
    first_card = _text_needed(slots, text, limit)[0]
    return bool(first_card[0, 0] == 0)


def _text_needed(slots: Sequence[Slot], text: np.ndarray, limit: float) -> list[np.ndarray]:
    """For each card, [VAE placed?, next unit]: the fewest text units that earlier cards must
    hold for this card and the later ones to take all the rest. ``len(text)`` means never.
    """
    never = len(text)
    needed = np.full((2, len(slots[0].seconds)), never)
    needed[1, -1] = never - 1
    tables = [needed]
    marks = np.append(text, -_NO_ROOM)
    for position, slot in reversed([*enumerate(slots)]):
        # Only the units where the later cards can start matter, and those are few.
        ends = np.flatnonzero((needed < never).any(axis=0))
        earlier = np.full_like(needed, never)
        if len(ends):
            # The first card starts at the first unit. No other can start too early for the limit.
            first = np.argmax(slot.seconds[:, ends[0]] <= limit)
            starts = slice(first, ends[-1] + 1) if position else slice(0, 1)
            in_time = slot.seconds[starts, ends] <= limit
            for before, takes_vae in ((0, 0), (0, 1), (1, 0)):
                room = slot.room_bytes[takes_vae][starts, ends]
                short = np.where(
                    in_time & (room >= 0), marks[needed[before + takes_vae, ends]] - room, -_NO_ROOM
                )
                earlier[before, starts] = np.minimum(
                    earlier[before, starts], np.searchsorted(text, short.min(axis=1))
                )
        needed = earlier
        tables.append(needed)
    return tables[::-1]


def _least_traffic(
    slots: Sequence[Slot], text: np.ndarray, incoming_bytes: np.ndarray, limit: float
) -> Cut:
    needed = _text_needed(slots, text, limit)
    # By (next unit, VAE placed?, text units placed); only states that can be completed are kept.
    best = {(0, 0, 0): Cut((), (), -1, 0)}
    for position, slot in enumerate(slots):
        following: dict[tuple[int, int, int], Cut] = {}
        for (start, placed, filled), cut in best.items():
            for takes_vae in range(2 - placed):
                room = slot.room_bytes[takes_vae][start]
                fills = np.searchsorted(text, text[filled] + room, side="right") - 1
                usable = (room >= 0) & (slot.seconds[start] <= limit)
                for end in np.flatnonzero(
                    usable & (fills >= needed[position + 1][placed + takes_vae])
                ).tolist():
                    key = end, placed + takes_vae, int(fills[end])
                    traffic = cut.traffic_bytes + int(incoming_bytes[start, end])
                    if key not in following or traffic < following[key].traffic_bytes:
                        vae_slot = position if takes_vae else cut.vae_slot
                        following[key] = Cut(
                            (*cut.unit_ends, end), (*cut.text_ends, key[2]), vae_slot, traffic
                        )
        best = following
    return min(best.values(), key=lambda cut: cut.traffic_bytes)
