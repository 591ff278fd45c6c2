"""The weight formats, without torch: how to detect each, and what it costs.

``runtime/weights/formats.py`` has the half of each that needs torch.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import gguf

from shardstudio.checkpoints.files.headers import Entry
from shardstudio.checkpoints.formats.header import Header, Unsupported
from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.settings import Hardware

_SCALES = (".scale_weight", ".weight_scale")
_TABLE_SIZE = 512  # of a 4-bit format: the two values of each byte
SCALE_TILE = 128, 4  # NVFP4's and MXFP8's scales are stored in tiles of so many rows and columns
_FP8_RECIPES = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise"


@dataclass(frozen=True)
class Stored:
    """One weight of a file, with its true shape."""

    shape: tuple[int, ...]
    data: Entry
    format: "Format"
    block: int = 1  # columns that are quantised together
    extras: Mapping[str, Entry] = field(default_factory=dict)  # its scales, by role
    state: Mapping[str, Any] = field(default_factory=dict)  # the format's own

    @property
    def size_bytes(self) -> int:
        """On a card."""
        return self.data.end - self.data.start + self.format.scale_bytes(self)


@dataclass(frozen=True)
class Format:
    name: str
    # What dequantising takes, in bytes for each weight. Both are counted, at 16 bits.
    scratch: int = 0  # beside the result
    traffic: int = 0

    half: ClassVar[str] = "formats:Native"  # its module and Packed class, in runtime.weights
    companions: ClassVar[tuple[str, ...]] = ()  # how the names of its other tensors end
    recipes: ClassVar[tuple[str, ...]] = ()  # its names in ComfyUI's files
    is_native: ClassVar[bool] = False  # torch has its values as a dtype, so any layer can load it
    is_int8: ClassVar[bool] = False  # its products run at a card's int8 rate

    # These are for a format that a setting converts blocks to, as they load.
    setting: ClassVar[str | None] = None  # the field of Hardware
    dtype: ClassVar[str | None] = None  # torch's name for what their matrices become
    weight_bytes: ClassVar[int] = 0
    note: ClassVar[str | None] = None  # for a plan that uses it

    @property
    def title(self) -> str:
        return self.name

    @property
    def is_converted(self) -> bool:
        """Such a block is widened whole for each call, and cannot be streamed from its file."""
        return self.dtype is not None

    @property
    def is_rounded(self) -> bool:
        """The linear layers of such a block are rounded to int8 on their card."""
        return self.is_int8 and self.setting is not None

    def detect(self, header: Header, key: str) -> Stored | None:
        """None if the weight has another format. Raises Unsupported if it only resembles this."""
        return None

    def scale_bytes(self, weight: Stored) -> int:
        """What it has on a card beside its data."""
        return 0

    def private_bytes(self, weight: Stored) -> int:
        """What is worked out as it loads, and so cannot stream from the file."""
        return 0


class Plain(Format):
    """Takes what no other format has."""

    is_native = True

    def detect(self, header: Header, key: str) -> Stored:
        entry = header.entries[key]
        is_number = entry.dtype in ("F64", "F32", "F16", "BF16", "I32", "I64")
        if header.path.suffix.lower() == ".gguf" and not is_number:
            raise Unsupported(f"GGUF's {entry.dtype}")
        if key.endswith(".weight") and entry.dtype[0] in "IU":
            raise Unsupported("integers of an unknown scheme")
        return Stored(entry.shape, entry, self)


class Fp8(Format):
    is_native, recipes = True, _FP8_RECIPES

    def detect(self, header: Header, key: str) -> Stored | None:
        entry = header.entries[key]
        if not entry.dtype.startswith("F8"):
            return None
        header.refuse_unknown_scales(key, "fp8")
        return Stored(entry.shape, entry, self)


class ConvertedFp8(Format):
    setting, dtype, weight_bytes = "fp8", "float8_e4m3fn", 1
    note = "Denoiser weights are stored in fp8, which changes the picture."


class ScaledFp8(Format):
    """With one scale for each row, or one for all."""

    half, companions, recipes = "formats:ScaledFp8", _SCALES, _FP8_RECIPES

    def detect(self, header: Header, key: str) -> Stored | None:
        entry = header.entries[key]
        if not (scales := header.beside(key, *_SCALES)):
            return None
        if entry.dtype[0] in "IU":
            raise Unsupported("scaled integers")
        header.refuse_unknown_scales(key, "fp8")
        if not entry.shape:
            raise Unsupported(f"fp8 with scales of an unknown kind, such as those of {key}")
        if not _is_by_row(scales, entry):
            raise Unsupported("fp8 with a scale for each block, but not as ComfyUI's MXFP8")
        return Stored(entry.shape, entry, self, extras={"scales": scales})

    def scale_bytes(self, weight: Stored) -> int:
        return 4 * weight.shape[0]


class Int8(Format):
    """With one scale for each row, or one for all. Its ``state`` has its recipe."""

    half, companions, recipes, is_int8 = "int8:Int8", _SCALES, ("int8_tensorwise",), True

    def detect(self, header: Header, key: str) -> Stored | None:
        entry, scales = header.entries[key], header.beside(key, *_SCALES)
        if entry.dtype != "I8" or not scales:
            return None
        header.refuse_unknown_scales(key, "int8")
        # Nothing else tells whether it was rotated.
        if not (recipe := header.recipe(key)):
            raise Unsupported("int8 without ComfyUI's comfy_quant recipe")
        if len(entry.shape) != 2 or not scales.dtype.startswith(("F32", "F16", "BF16")):
            raise Unsupported(f"int8 in a layout that is not known, as in {key}")
        if not _is_by_row(scales, entry):
            raise Unsupported("int8 with a scale for each block")
        if recipe.group and entry.shape[1] % recipe.group:
            fault = f"the rows of {key} are not whole groups of {recipe.group}"
            raise incomplete(header.path.name, fault)
        block = recipe.group or 1
        return Stored(entry.shape, entry, self, block, {"scales": scales}, {"recipe": recipe})

    def scale_bytes(self, weight: Stored) -> int:
        return 4 * weight.shape[0]


class RoundedInt8(Format):
    setting, weight_bytes, is_int8 = "int8", 1, True
    note = "The weights are rounded to int8 as they load, which changes the picture a little."


class Mxfp8(Format):
    """fp8 values, and a power of two for each block of them."""

    _BLOCK = 32
    half, companions, recipes = "formats:Mxfp8", _SCALES, ("mxfp8",)

    def detect(self, header: Header, key: str) -> Stored | None:
        if not ((recipe := header.recipe(key)) and recipe.name in self.recipes):
            return None
        header.refuse_unknown_scales(key, "MXFP8")
        entry, scales = header.entries[key], header.beside(key, *_SCALES)
        is_whole = (
            entry.dtype == "F8_E4M3"
            and len(entry.shape) == 2
            and scales is not None
            and scales.dtype in ("F8_E8M0", "U8")
            and _is_tiled(scales, entry.shape, self._BLOCK)
        )
        if not (scales and is_whole):
            raise Unsupported("MXFP8 in another layout than ComfyUI's")
        return Stored(entry.shape, entry, self, self._BLOCK, {"scales": scales})

    def scale_bytes(self, weight: Stored) -> int:
        return math.prod(weight.shape) // weight.block

    private_bytes = scale_bytes


class Gguf(Format):
    half = "formats:Gguf"

    @property
    def title(self) -> str:
        return f"GGUF {self.name}"

    @property
    def block_sizes(self) -> tuple[int, int]:
        """In weights and in bytes."""
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]]

    def detect(self, header: Header, key: str) -> Stored | None:
        entry = header.entries[key]
        if entry.dtype != self.name:
            return None
        return Stored(entry.shape, entry, self, self.block_sizes[0])


class _FourBits(Format):
    def scale_bytes(self, weight: Stored) -> int:
        return 4 * (math.prod(weight.shape) // weight.block + _TABLE_SIZE)

    def private_bytes(self, weight: Stored) -> int:
        return 4 * (math.prod(weight.shape) // weight.block)


class Nf4(_FourBits):
    """bitsandbytes'. Its shape is not in the header, but in a small tensor that holds JSON."""

    _STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
    _TENSORS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
    half, companions = "formats:Nf4", _STATES + _TENSORS

    def detect(self, header: Header, key: str) -> Stored | None:
        entries, entry = header.entries, header.entries[key]
        states = [entries[key + end] for end in self._STATES if key + end in entries]
        if not states:
            return None
        extras = {end[1:]: entries[key + end] for end in self._TENSORS if key + end in entries}
        try:
            state = json.loads(header.json_bytes(states[0]))
            (rows, columns), block = map(int, state["shape"]), int(state["blocksize"])
            is_whole = (
                rows * columns == 2 * (entry.end - entry.start)
                and extras["absmax"].shape == (math.ceil(rows * columns / block),)
                and extras["quant_map"].shape == (16,)
                and (extras["absmax"].dtype == "U8") == (len(extras) == len(self._TENSORS))
            )
        except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
            is_whole = False
        if not is_whole:
            fault = f"it is an NF4 file, but {key} has no valid NF4 scales"
            raise incomplete(header.path.name, fault)
        return Stored((rows, columns), entry, self, block, extras, state)

    def private_bytes(self, weight: Stored) -> int:
        return super().private_bytes(weight) if "nested_absmax" in weight.extras else 0


class Nvfp4(_FourBits):
    """Two values a byte, an fp8 scale for each block of them, and one scale for all."""

    _BLOCK, _OVERALL = 16, ".weight_scale_2"
    _OTHER_LAYOUT = "NVFP4 in another layout than ComfyUI's"
    half, companions, recipes = "formats:Nvfp4", (*_SCALES, _OVERALL), ("nvfp4",)

    def detect(self, header: Header, key: str) -> Stored | None:
        if not (overall := header.beside(key, self._OVERALL)):
            return None
        header.refuse_unknown_scales(key, "NVFP4")
        entry, scales = header.entries[key], header.beside(key, *_SCALES)
        if entry.dtype != "U8" or len(entry.shape) != 2 or not scales:
            raise Unsupported(self._OTHER_LAYOUT)
        rows, columns = entry.shape[0], 2 * entry.shape[1]
        # NVIDIA's own tool gives the same names, with the values and scales in another order.
        is_whole = (
            header.recipe(key) is not None
            and _is_tiled(scales, (rows, columns), self._BLOCK)
            and scales.dtype in ("F8_E4M3", "U8")
            and math.prod(overall.shape) == 1
        )
        if not is_whole:
            raise Unsupported(self._OTHER_LAYOUT)
        extras = {"scales": scales, "overall": overall}
        return Stored((rows, columns), entry, self, self._BLOCK, extras)


def _is_by_row(scales: Entry, weight: Entry) -> bool:
    return scales.shape[1:] in ((), (1,)) and math.prod(scales.shape) in (1, weight.shape[0])


def _is_tiled(scales: Entry, shape: tuple[int, ...], block: int) -> bool:
    rows, columns = shape
    sides = zip((rows, columns // block), SCALE_TILE, strict=True)
    padded = tuple(math.ceil(side / tile) * tile for side, tile in sides)
    return columns % block == 0 and scales.shape == padded


PLAIN = Plain("plain")
INT8 = Int8("int8", traffic=7)  # where a card must unpack it
# The types for which diffusers has a dequantiser.
GGUF = {
    name: Gguf(name, scratch, traffic)
    for names, scratch, traffic in (
        ("Q8_0", 3, 7),
        ("Q4_0 Q4_1 Q4_K Q2_K", 6, 15),
        ("Q6_K Q5_K Q3_K", 8, 24),
        ("Q5_0 Q5_1 IQ4_NL IQ4_XS", 13, 39),
    )
    for name in names.split()
}
# A weight has the first one that detects it.
FORMATS: tuple[Format, ...] = (
    *GGUF.values(),
    Nf4("NF4", scratch=6, traffic=23),
    Nvfp4("NVFP4", scratch=6, traffic=23),
    Mxfp8("MXFP8", scratch=5, traffic=19),
    INT8,
    ScaledFp8("scaled fp8", traffic=7),
    Fp8("fp8", traffic=3),
    RoundedInt8("int8", traffic=INT8.traffic),
    ConvertedFp8("fp8"),
    PLAIN,
)


def chosen(hardware: Hardware) -> Format:
    """For the blocks of a file that is not quantised."""
    return next((f for f in FORMATS if f.setting and getattr(hardware, f.setting)), PLAIN)
