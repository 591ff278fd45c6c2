"""What a quantised network takes while the matrices of its blocks stay as they are in its file."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardstudio.checkpoints.formats import GGUF, PLAIN, Format, Stored
from shardstudio.models.shapes import Config

UNPACKED_AT_ONCE = 2**24  # weights, which bounds the dequantiser's own tensors

_LISTS = {
    "double_blocks": "transformer_blocks",
    "single_blocks": "single_transformer_blocks",
    "enc.blk": "encoder.block",
    "model.layers": "layers",
}
_BLOCK = re.compile(rf"({'|'.join(map(re.escape, [*_LISTS, *_LISTS.values()]))})\.(\d+)\b")
_MODULATION = re.compile(r"mod(ulation)?\.lin|norm1?(_context)?\.linear")
_NO_MATRIX = re.compile(r"relative_attention_bias|attn_rel_b")  # an embedding


class Rates(NamedTuple):
    """Bytes a weight, in one block."""

    layers: float
    modulation: float


@dataclass(frozen=True)
class Quantised:
    """The figures of one file, whose weights may have several formats."""

    format: Format  # of most of them, with the costs of the mixture
    usual: Rates
    largest_matrix: int  # in weights
    column_blocks: int  # every matrix has a multiple of so many blocks in a row
    blocks: Mapping[str, Rates] = field(default_factory=dict)  # by path; the others are as usual
    private_bytes: int = 0  # that are worked out on the host, and stay there if they stream

    def rates(self, path: str) -> Rates | None:
        """None for a module that is no block."""
        return self.blocks.get(path, self.usual) if block_of(path) == path else None

    def unpacking_bytes(self, weight_bytes: int, ranks: int = 1) -> int:
        """What one layer's call takes beside its inputs and outputs."""
        weights, scratch = self.largest_matrix // ranks, self.format.scratch * weight_bytes // 2
        return weights * weight_bytes + scratch * min(weights, UNPACKED_AT_ONCE)


def block_of(name: str) -> str | None:
    """The path of the block that holds a layer, from its name in a file or in the model."""
    found = _BLOCK.match(name)
    return f"{_LISTS.get(found[1], found[1])}.{found[2]}" if found else None


def stays_packed(name: str, shape: tuple[int, ...]) -> bool:
    """In a network that is quantised. Its header cannot tell which layers are linear."""
    is_matrix = len(shape) == 2 and not _NO_MATRIX.search(name)
    return is_matrix and block_of(name) is not None


def measured(weights: Mapping[str, Stored]) -> Quantised | None:
    """None if no block is quantised."""
    kept = {name: weight for name, weight in weights.items() if stays_packed(name, weight.shape)}
    formats = Counter(weight.format for weight in kept.values() if weight.format != PLAIN)
    if not formats:
        return None
    groups: dict[tuple[str, bool], list[Stored]] = defaultdict(list)
    for name, weight in kept.items():
        groups[str(block_of(name)), bool(_MODULATION.search(name))].append(weight)

    def rate(group: list[Stored]) -> float:
        return sum(w.size_bytes for w in group) / (sum(math.prod(w.shape) for w in group) or 1)

    blocks = {
        path: Rates(rate(groups[path, False]), rate(groups[path, True])) for path, _ in list(groups)
    }
    scratch = max(format.scratch for format in formats)
    traffic = round(sum(format.traffic for format in formats.elements()) / formats.total())
    unpacked = (w for name, w in weights.items() if name not in kept and not w.format.is_native)
    unpacked_bytes = sum(2 * math.prod(weight.shape) for weight in unpacked)  # at 16 bits
    return Quantised(
        replace(formats.most_common(1)[0][0], scratch=scratch, traffic=traffic),
        max(blocks.values()),
        max(math.prod(weight.shape) for weight in kept.values()),
        math.gcd(*(weight.shape[1] // weight.block for weight in kept.values())),
        blocks,
        unpacked_bytes + sum(weight.format.private_bytes(weight) for weight in kept.values()),
    )


def assumed_gguf(name: str, config: Config) -> Quantised:
    """For a catalog's GGUF file of Flux or T5 that is not here yet."""
    block, block_bytes = GGUF[name].block_sizes
    width = config.get("d_model") or config["num_attention_heads"] * config["attention_head_dim"]
    rate, largest = block_bytes / block, width * config.get("d_ff", 6 * width)
    return Quantised(GGUF[name], Rates(rate, rate), largest, width // block)
