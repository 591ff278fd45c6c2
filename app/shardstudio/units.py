"""Sizes, as people type and read them."""

import re

from shardstudio.errors import BadInput

MIB, GIB = 2**20, 2**30
MAX_CARDS = 16
MAX_BYTES = 2**46  # 64 TiB: beyond any card, and sums of such sizes still fit 64 bits
_UNITS = {"kib": 2**10, "mib": MIB, "gib": GIB, "kb": 10**3, "mb": 10**6, "gb": 10**9}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?b)|0", text.strip().lower())
    if not match:
        raise BadInput(f"'{text}' is not an amount of memory. Write it as 24GiB or 22731MiB.")
    size_bytes = float(match[1]) * _UNITS[match[2]] if match[1] else 0
    if size_bytes > MAX_BYTES:
        raise BadInput(f"'{text}' is too much memory. Use {MAX_BYTES // GIB}GiB at most.")
    return int(size_bytes)


def exact_text(size_bytes: int) -> str:
    """The fewest decimals of a GiB that ``parse_bytes`` reads as this size."""
    texts = (f"{size_bytes / GIB:.{decimals}f}GiB" for decimals in range(31))
    return next(text for text in texts if parse_bytes(text) == size_bytes)


def parse_cards(text: str, default_bytes: int | None = None) -> tuple[int, ...]:
    """``2x22731MiB,12GiB`` is three cards. With a default size, ``2`` is two."""
    if default_bytes:
        items = (item.strip() for item in text.split(","))
        size = exact_text(default_bytes)
        sizes = counted_items(",".join(f"{i}x{size}" if i.isdecimal() else i for i in items), text)
    else:
        sizes = counted_items(text)
    if not all(sizes_bytes := tuple(map(parse_bytes, sizes))):
        raise _not_cards(text)
    return sizes_bytes


def counted_items(text: str, as_typed: str | None = None) -> list[str]:
    """``2xa,b`` is a, a and b: one for each GPU."""
    items: list[str] = []
    for entry in text.lower().replace("\u00d7", "x").split(","):
        count, _, item = (part.strip() for part in entry.rpartition("x"))
        cards = int(count or 1) if re.fullmatch(r"\d{0,6}", count) else 0
        if not (item and 0 < cards <= MAX_CARDS - len(items)):
            raise _not_cards(as_typed or text)
        items += [item] * cards
    return items


def _not_cards(text: str) -> BadInput:
    return BadInput(f"'{text}' is not a list of 1 to {MAX_CARDS} GPUs. Write it as 2x24GiB,12GiB.")


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})\s*[x\u00d7]\s*(\d{1,6})", text.strip().lower())
    if not match:
        raise BadInput(f"The size '{text}' is not WIDTHxHEIGHT. Write it as 1024x768.")
    return int(match[1]), int(match[2])


def memory_text(size_bytes: float) -> str:
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.{0 if size_bytes >= 100 * MIB else 1}f} MiB"
    return f"{size_bytes / 2**10:.0f} KiB"


def transfer_text(size_bytes: float) -> str:
    """Downloads and traffic are quoted in powers of ten."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes / 1e3:.0f} kB"


def step_text(seconds: float) -> str:
    return f"{seconds:.2f} s"


def seconds_text(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.{0 if seconds >= 20 else 1}f} s"
