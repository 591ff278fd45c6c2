"""Common cards and links by name, to plan for hardware that is not at hand.

The speeds are estimates, from data sheets and public reports.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from shardstudio.errors import BadInput
from shardstudio.planning.hardware.cards import Card, CardSpeeds, Host, assumed
from shardstudio.planning.hardware.systems import on_system
from shardstudio.system import System
from shardstudio.units import MIB, counted_items, parse_cards

_MEMORY_SHARE = 0.8  # of the data sheet's bandwidth, that kernels reach
_MAKERS_PREFIXES = "nvidia|geforce|tesla|[rg]tx"


class _Model(NamedTuple):
    title: str
    mib: int
    capability: tuple[int, int]
    # Sustained TFLOPS: 16-bit matrix products, fused attention, and float32 products.
    products: float
    attention: float
    float32: float
    memory_gbps: float
    int8: float  # sustained TOPS; 0 without such tensor cores


MODELS = {
    "2080ti": _Model("RTX 2080 Ti", 11264, (7, 5), 45, 27, 11, 616, 130),
    "3060": _Model("RTX 3060", 12288, (8, 6), 25, 24, 9, 360, 75),
    "3060ti": _Model("RTX 3060 Ti", 8192, (8, 6), 31, 29, 11, 448, 93),
    "3070": _Model("RTX 3070", 8192, (8, 6), 39, 37, 14, 448, 117),
    "3080": _Model("RTX 3080", 10240, (8, 6), 58, 53, 20, 760, 174),
    "3080ti": _Model("RTX 3080 Ti", 12288, (8, 6), 66, 60, 23, 912, 198),
    "3090": _Model("RTX 3090", 24576, (8, 6), 69, 63, 24, 936, 210),
    "3090ti": _Model("RTX 3090 Ti", 24564, (8, 6), 78, 71, 27, 1008, 234),
    "4060": _Model("RTX 4060", 8188, (8, 9), 29, 27, 10, 272, 84),
    "4060ti": _Model("RTX 4060 Ti 16 GB", 16380, (8, 9), 43, 40, 14, 288, 125),
    "4070": _Model("RTX 4070", 12282, (8, 9), 57, 53, 19, 504, 165),
    "4070super": _Model("RTX 4070 Super", 12282, (8, 9), 69, 64, 23, 504, 200),
    "4070ti": _Model("RTX 4070 Ti", 12282, (8, 9), 78, 73, 26, 504, 226),
    "4070tisuper": _Model("RTX 4070 Ti Super", 16376, (8, 9), 86, 80, 29, 672, 249),
    "4080": _Model("RTX 4080", 16376, (8, 9), 95, 89, 32, 717, 276),
    "4080super": _Model("RTX 4080 Super", 16376, (8, 9), 101, 95, 34, 736, 293),
    "4090": _Model("RTX 4090", 24564, (8, 9), 160, 150, 55, 1008, 460),
    "5060": _Model("RTX 5060", 8151, (12, 0), 37, 35, 13, 448, 107),
    "5060ti": _Model("RTX 5060 Ti 16 GB", 16311, (12, 0), 46, 43, 16, 448, 140),
    "5070": _Model("RTX 5070", 12227, (12, 0), 60, 56, 20, 672, 174),
    "5070ti": _Model("RTX 5070 Ti", 16303, (12, 0), 86, 80, 29, 896, 249),
    "5080": _Model("RTX 5080", 16303, (12, 0), 110, 102, 37, 960, 319),
    "5090": _Model("RTX 5090", 32607, (12, 0), 205, 190, 69, 1792, 600),
    "t4": _Model("T4", 15360, (7, 5), 25, 15, 5, 320, 50),
    "v100": _Model("V100 32 GB", 32768, (7, 0), 90, 35, 14, 900, 0),
    "a10": _Model("A10", 22731, (8, 6), 70, 60, 18, 600, 140),
    "a10g": _Model("A10G", 22731, (8, 6), 66, 60, 20, 600, 140),
    "a6000": _Model("RTX A6000", 49140, (8, 6), 110, 95, 24, 768, 220),
    "a100": _Model("A100 80 GB", 81152, (8, 0), 250, 180, 18, 2039, 480),
    "l4": _Model("L4", 22731, (8, 9), 55, 50, 15, 300, 110),
    "l20": _Model("L20", 46068, (8, 9), 115, 105, 45, 864, 230),
    "l40s": _Model("L40S", 45458, (8, 9), 200, 170, 50, 864, 400),
    "h100": _Model("H100", 81559, (9, 0), 680, 350, 50, 3350, 1200),
}


class _Link(NamedTuple):
    title: str
    # Bytes a second, each way.
    between_cards: float
    to_host: float


LINKS = {
    "pcie3x4": _Link("PCIe 3 with 4 lanes", 1.25e9, 3e9),  # a chipset's slot
    "pcie3": _Link("PCIe 3, or 4 with 8 lanes", 5e9, 12e9),
    "pcie4": _Link("PCIe 4", 10e9, 24e9),
    "nvlink": _Link("NVLink", 200e9, 24e9),
}


def named_host(text: str, link: str | None = None, system: System = "linux") -> Host:
    """A Spaces tier, or a list of cards by name or by size: ``2x3090``, ``4090,12GiB``."""
    tier = PRESETS.get(text.strip())
    host = tier or _listed(text)
    return on_system(_linked(host, link) if link else host, "linux" if tier else system)


def _linked(host: Host, name: str) -> Host:
    def in_its_slot(card: Card) -> Card:
        # A board that has a chipset's slot gives its first card a full one.
        is_first = name == "pcie3x4" and card.index == 0 and len(host.cards) > 1
        speed = LINKS["pcie3" if is_first else name].to_host
        from_file = min(speed, Card.host_bytes_per_second)
        return replace(card, pinned_bytes_per_second=speed, host_bytes_per_second=from_file)

    cards, speed = tuple(map(in_its_slot, host.cards)), LINKS[name].between_cards
    return replace(host, cards=cards, link_bytes_per_second=speed, link_name=name)


def with_usual_speeds(card: Card) -> Card | None:
    """Those of its model, if the name that the driver gives it is known."""
    name = re.sub(_MAKERS_PREFIXES, "", card.name.lower()).replace(" ", "")
    known = (key for key in MODELS if re.match(rf"{key}(?!\d)", name) and "laptop" not in name)
    if not (key := max(known, key=len, default=None)):
        return None
    return replace(card, **CardSpeeds.of(_card(key))._asdict())


def _listed(text: str) -> Host:
    bare = re.sub(_MAKERS_PREFIXES, "", text.lower())  # whose x would be read as "times"
    cards = (
        replace(_card(item), index=index) for index, item in enumerate(counted_items(bare, text))
    )
    return Host(tuple(cards))


def _card(item: str) -> Card:
    if item.endswith("b"):
        return assumed(parse_cards(item)).cards[0]
    if not (model := MODELS.get(item.replace(" ", ""))):
        raise BadInput(
            f"'{item}' is not an amount of memory or a known card. Write it as 24GiB, or use "
            f"{', '.join(MODELS)}."
        )
    return Card(
        0,
        model.title,
        model.mib * MIB,
        capability=model.capability,
        flops=model.products * 1e12,
        attention_share=model.attention / model.products,
        float32_share=model.float32 / model.products,
        int8_share=model.int8 / model.products or 1,
        flops_per_byte=1e3 * model.products / (_MEMORY_SHARE * model.memory_gbps),
    )


# The multi-GPU hardware of Hugging Face Spaces.
PRESETS = {
    tier: _linked(_listed(cards), link)
    for tier, cards, link in (
        ("a10g-largex2", "2xa10g", "pcie3"),
        ("a10g-largex4", "4xa10g", "pcie3"),
        ("l4x4", "4xl4", "pcie3"),
        ("l40sx4", "4xl40s", "pcie3"),
        ("l40sx8", "8xl40s", "pcie3"),
        ("a100x4", "4xa100", "nvlink"),
        ("a100x8", "8xa100", "nvlink"),
    )
}
