"""Sizes, as people type and read them."""

import re

from app.errors import BadInput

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
    sizes: list[int] = []
    for item in text.lower().replace("\u00d7", "x").split(","):
        count, _, size = (part.strip() for part in item.rpartition("x"))
        if default_bytes and not count and size.isdecimal():
            count, size_bytes = size, default_bytes
        else:
            count, size_bytes = count or "1", parse_bytes(size) if size else 0
        cards = int(count) if re.fullmatch(r"\d{1,6}", count) else 0
        if not (size_bytes and 0 < cards <= MAX_CARDS - len(sizes)):
            raise BadInput(
                f"'{text}' is not a list of 1 to {MAX_CARDS} GPUs. Write it as 2x24GiB,12GiB."
            )
        sizes += [size_bytes] * cards
    return tuple(sizes)


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})\s*[x\u00d7]\s*(\d{1,6})", text.strip().lower())
    if not match:
        raise BadInput(f"size '{text}' is not WIDTHxHEIGHT. Write it as 1024x768.")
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


def seconds_text(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.{0 if seconds >= 20 else 1}f} s"
