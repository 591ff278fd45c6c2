"""What a quantised network takes while the matrices of its blocks stay as they are in its file."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardstudio.checkpoints.formats import GGUF, PLAIN, Format, Stored
from shardstudio.models.network import Blocks
from shardstudio.models.shapes import Config

UNPACKED_AT_ONCE = 2**24  # weights, which bounds the dequantiser's own tensors
ROUNDED_AT_ONCE = 2**22  # likewise, where they are rounded to int8 or merged with a LoRA
_HEADS = {"lm_head.weight", "output.weight"}  # of a language model, which is never loaded


class Rates(NamedTuple):
    """Bytes a weight, in one block."""

    layers: float
    modulation: float
    int8_share: float = 0.0  # of the layers' weights, those that multiply in int8


@dataclass(frozen=True)
class Quantised:
    """The figures of one file, whose weights may have several formats."""

    format: Format  # of most of them, with the costs of the mixture
    usual: Rates
    largest_matrix: int  # in weights
    column_blocks: int  # every matrix has a multiple of so many blocks in a row
    design: Blocks
    blocks: Mapping[str, Rates] = field(default_factory=dict)  # by path; the others are as usual
    has_int8: bool = False
    private_bytes: int = 0  # that are worked out on the host, and stay there if they stream

    def rates(self, path: str) -> Rates | None:
        """None for a module that is no block."""
        return self.blocks.get(path, self.usual) if self.design.holding(path) == path else None

    def unpacking_bytes(self, weight_bytes: int, ranks: int = 1) -> int:
        """What one layer's call takes beside its inputs and outputs."""
        weights, scratch = self.largest_matrix // ranks, self.format.scratch * weight_bytes // 2
        return weights * weight_bytes + scratch * min(weights, UNPACKED_AT_ONCE)


def measured(weights: Mapping[str, Stored], design: Blocks) -> Quantised | None:
    """None if no block is quantised."""
    kept = {
        name: weight
        for name, weight in weights.items()
        if len(weight.shape) == 2
        and design.holding(name)
        and not re.search(design.embeddings, name)
    }
    formats = Counter(weight.format for weight in kept.values() if weight.format != PLAIN)
    if not formats:
        return None
    groups: dict[tuple[str, bool], list[Stored]] = defaultdict(list)
    for name, weight in kept.items():
        groups[str(design.holding(name)), bool(re.search(design.modulation, name))].append(weight)

    def rate(group: list[Stored]) -> float:
        return sum(w.size_bytes for w in group) / (sum(math.prod(w.shape) for w in group) or 1)

    def rates(layers: list[Stored], modulation: list[Stored]) -> Rates:
        in_int8 = sum(math.prod(w.shape) for w in layers if _multiplies_in_int8(w))
        share = in_int8 / (sum(math.prod(w.shape) for w in layers) or 1)
        return Rates(rate(layers), rate(modulation), share)

    blocks = {path: rates(groups[path, False], groups[path, True]) for path, _ in list(groups)}
    scratch = max(format.scratch for format in formats)
    traffic = round(sum(format.traffic for format in formats.elements()) / formats.total())
    others = weights.keys() - kept.keys() - _HEADS
    unpacked = (weights[name] for name in others if not weights[name].format.is_native)
    unpacked_bytes = sum(2 * math.prod(weight.shape) for weight in unpacked)  # at 16 bits
    return Quantised(
        replace(formats.most_common(1)[0][0], scratch=scratch, traffic=traffic),
        max(blocks.values()),
        max(math.prod(weight.shape) for weight in kept.values()),
        math.gcd(*(weight.shape[1] // weight.block for weight in kept.values())),
        design,
        blocks,
        any(format.is_int8 for format in formats),
        unpacked_bytes + sum(weight.format.private_bytes(weight) for weight in kept.values()),
    )


def _multiplies_in_int8(weight: Stored) -> bool:
    return weight.format.is_int8 and not weight.state["recipe"].wants_unpacking


def assumed_gguf(name: str, design: Blocks, config: Config) -> Quantised:
    """For a catalog's GGUF file that is not here yet."""
    assert design.largest_matrix, "the catalog has a GGUF file of a network that cannot size it"
    block, block_bytes = GGUF[name].block_sizes
    rate, (width, length) = block_bytes / block, design.largest_matrix(config)
    return Quantised(GGUF[name], Rates(rate, rate), width * length, width // block, design)
