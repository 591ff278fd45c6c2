"""What a quantised network takes while the matrices of its blocks stay as they are in its file."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import gguf

from shardstudio.checkpoints.formats.stored import FP8, GGUF_FORMS, NF4, NVFP4, SCALED_FP8, Stored
from shardstudio.models.family import Config

# The classes whose blocks stay packed. Any other is unpacked as it loads.
PACKED_CLASSES = (
    *("FluxTransformer2DModel", "Flux2Transformer2DModel", "FluxControlNetModel"),
    *("T5EncoderModel", "Qwen3ForCausalLM", "Qwen3Model"),
)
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


class Cost(NamedTuple):
    """Of unpacking, in bytes for each weight. Both are counted, at 16 bits."""

    scratch: int  # beside the result
    traffic: int


_COSTS = {
    FP8: Cost(0, 3),
    SCALED_FP8: Cost(0, 7),
    **dict.fromkeys((NF4, NVFP4), Cost(6, 23)),
    "Q8_0": Cost(3, 7),
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K", "Q2_K"), Cost(6, 15)),
    **dict.fromkeys(("Q6_K", "Q5_K", "Q3_K"), Cost(8, 24)),
    **dict.fromkeys(("Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS"), Cost(13, 39)),
}


class Rates(NamedTuple):
    """Bytes a weight, in one block."""

    layers: float
    modulation: float


@dataclass(frozen=True)
class Packing:
    title: str
    usual: Rates
    largest_matrix: int  # in weights
    column_blocks: int  # every matrix has a multiple of so many blocks in a row
    cost: Cost
    blocks: Mapping[str, Rates] = field(default_factory=dict)  # by path; the others are as usual
    private_weights: int = 0  # that are unpacked on the host if they stream, counted at 16 bits

    def rates(self, path: str) -> Rates | None:
        """None for a module that is no block."""
        return self.blocks.get(path, self.usual) if block_of(path) == path else None

    def unpacking_bytes(self, weight_bytes: int, ranks: int = 1) -> int:
        """What one layer's call takes beside its inputs and outputs."""
        weights, scratch = self.largest_matrix // ranks, self.cost.scratch * weight_bytes // 2
        return weights * weight_bytes + scratch * min(weights, UNPACKED_AT_ONCE)


def block_of(name: str) -> str | None:
    """The path of the block that holds a layer, from its name in a file or in the model."""
    found = _BLOCK.match(name)
    return f"{_LISTS.get(found[1], found[1])}.{found[2]}" if found else None


def stays_packed(name: str, shape: tuple[int, ...]) -> bool:
    """In a network that has a Packing."""
    is_matrix = len(shape) == 2 and not _NO_MATRIX.search(name)
    return is_matrix and block_of(name) is not None


def packing_of(weights: Mapping[str, Stored]) -> Packing | None:
    """None if no block is quantised."""
    kept = {name: weight for name, weight in weights.items() if stays_packed(name, weight.shape)}
    forms = Counter(weight.form for weight in kept.values() if weight.form)
    if not forms:
        return None
    groups: dict[tuple[str, bool], list[Stored]] = defaultdict(list)
    for name, weight in kept.items():
        groups[str(block_of(name)), bool(_MODULATION.search(name))].append(weight)

    def rate(group: list[Stored]) -> float:
        return sum(w.size_bytes for w in group) / (sum(math.prod(w.shape) for w in group) or 1)

    blocks = {
        path: Rates(rate(groups[path, False]), rate(groups[path, True])) for path, _ in list(groups)
    }
    others = (w for name, w in weights.items() if name not in kept and w.form not in (None, FP8))
    # The scales of these are worked out as they load, in float32.
    rescaled = (w for w in kept.values() if w.form == NVFP4 or "nested_absmax" in w.extras)
    scale_count = sum(math.prod(weight.shape) // weight.block for weight in rescaled)
    return Packing(
        _title(forms.most_common(1)[0][0]),
        max(blocks.values()),
        max(math.prod(weight.shape) for weight in kept.values()),
        math.gcd(*(weight.shape[1] // weight.block for weight in kept.values())),
        Cost(
            max(_COSTS[form].scratch for form in forms),
            round(sum(_COSTS[form].traffic * n for form, n in forms.items()) / forms.total()),
        ),
        blocks,
        sum(math.prod(w.shape) for w in others) + 2 * scale_count,
    )


def assumed_packing(form: str, config: Config) -> Packing:
    """For a catalog's GGUF file of Flux or T5 that is not here yet."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[form]]
    width = config.get("d_model") or config["num_attention_heads"] * config["attention_head_dim"]
    rate, largest = block_bytes / block, width * config.get("d_ff", 6 * width)
    return Packing(_title(form), Rates(rate, rate), largest, width // block, _COSTS[form])


def _title(form: str) -> str:
    return f"GGUF {form}" if form in GGUF_FORMS else form
