"""Groups a LoRA file's tensors into updates, one for each layer that it changes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardstudio.models.shapes import DENOISER_PREFIX, FIRST_LAYERS, Shapes

PEFT_STEM = "adapter_model"
_ADAPTER = r"(?:\.(?!weight$|bias$|\d+\.)[^.]+)?"  # PEFT's name for it, such as "default"
_ROLES = {
    "down": rf"(?:lora_(?:down|A){_ADAPTER}|(?:lora\.|lora_linear_layer\.)?down)(?:\.weight)?",
    "up": rf"(?:lora_(?:up|B){_ADAPTER}|(?:lora\.|lora_linear_layer\.)?up)(?:\.weight)?",
    "mid": r"lora_mid\.weight",
    "up_bias": rf"(?:lora_B|lora_up){_ADAPTER}\.bias",
    "magnitude": rf"dora_scale|lora_magnitude_vector{_ADAPTER}(?:\.weight)?|magnitude",
    "diff": r"diff|w_norm",
    "diff_bias": r"diff_b|b_norm",
    "new_weight": r"weight|scale",
    **{
        name: name if name == "alpha" else name + _ADAPTER
        for name in (
            *("alpha", "lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"),
            *("lokr_t2", "hada_w1_a", "hada_w1_b", "hada_t1", "hada_w2_a", "hada_w2_b", "hada_t2"),
        )
    },
}
_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:" + "|".join(f"(?P<{role}>{ends})" for role, ends in _ROLES.items()) + ")"
)
_MARK = re.compile(r"lora\d?[_.]|\.lokr_|\.hada_|\.oft_|\.diff(_b)?$")
# What torch.compile, distributed training, checkpointing and PEFT add to a layer's name.
_WRAPPERS = re.compile(
    r"(?:^|(?<=[._]))"
    r"(?:_?(?:orig_mod|(?:fsdp|checkpoint)_wrapped_module)|module|base_model[._]model)[._]"
)
# Early diffusers kept LoRAs in attention processors.
_EARLY = (
    (re.compile(r"_processor_to_out_lora$"), "_to_out_0"),
    (re.compile(r"_processor_(to_[qkv])_lora$"), r"_\1"),
    (re.compile(r"_to_([qkv]|out)_lora$"), r"_\1_proj"),
)


class Factor(NamedTuple):
    """A matrix, as keys of the file: one whole, or the product of two with perhaps a core."""

    left: str
    right: str | None
    core: str | None  # of a convolution
    shape: tuple[int, int]  # a convolution's kernel is part of the columns
    rank: int = 0
    left_transposed: bool = False


@dataclass(frozen=True)
class Update:
    """The factors multiply element by element, as in LoHa, or as a Kronecker product."""

    name: str  # of the layer, as the file has it
    keys: Mapping[str, str]  # by role
    factors: tuple[Factor, ...] = ()
    is_kronecker: bool = False

    @property
    def unwrapped_name(self) -> str:
        return _WRAPPERS.sub("", self.name)

    @property
    def flat_name(self) -> str:
        """Trainers write dots or underscores."""
        name = self.unwrapped_name.replace(".", "_").replace("__", "_")
        for pattern, replacement in _EARLY if name.endswith("_lora") else ():
            name = pattern.sub(replacement, name)
        return name

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = zip(*(factor.shape for factor in self.factors), strict=True)
        return (math.prod(rows), math.prod(columns)) if self.is_kronecker else (rows[0], columns[0])

    @property
    def rank(self) -> int:
        """By which alpha is divided. Without one, alpha has no effect."""
        return next((factor.rank for factor in self.factors[::-1] if factor.rank), 0)

    def scales_inputs(self, shapes: Shapes) -> bool:
        """For a DoRA. PEFT's are by output, and of the others only the scales' shape tells."""
        key = self.keys["magnitude"]
        return key.endswith("dora_scale") and len(shapes[key]) > 1 and shapes[key][0] == 1

    @property
    def is_low_rank(self) -> bool:
        """It can run beside its layer. Any other must be merged into the weight."""
        return len(self.factors) == 1 and self.rank > 0 and "magnitude" not in self.keys


def is_lora(shapes: Shapes) -> bool:
    """A checkpoint that has been merged with one may keep some of its keys."""
    is_checkpoint = any(f"{DENOISER_PREFIX}{layer}.weight" in shapes for layer in FIRST_LAYERS)
    return not is_checkpoint and any(_MARK.search(key) for key in shapes)


def peft_config(path: Path) -> Path | None:
    """PEFT saves a LoRA's alpha in a file beside it."""
    config = path.with_name("adapter_config.json")
    return config if path.stem == PEFT_STEM and config.is_file() else None


def updates_in(shapes: Shapes) -> tuple[list[Update], list[str]]:
    """Also returns the keys that are part of no whole update."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    updates, unread = [], []
    for key in shapes:
        found = _KEY.fullmatch(key)
        if found and found.lastgroup not in layers[found["layer"]]:  # else a second adapter's
            layers[found["layer"]][str(found.lastgroup)] = key
        else:
            unread.append(key)
    for name, keys in layers.items():
        try:
            updates.append(_update(name, keys, shapes))
        except (KeyError, IndexError, ValueError):
            unread += keys.values()
    return updates, unread


def _update(name: str, keys: Mapping[str, str], shapes: Shapes) -> Update:
    def whole(role: str) -> Factor:
        shape = shapes[keys[role]]
        return Factor(keys[role], None, None, (shape[0], math.prod(shape[1:])))

    def product(left: str, right: str, core: str = "") -> Factor:
        transposed = core in keys and core != "mid"
        rows, *inner = shapes[keys[left]][:: -1 if transposed else 1]
        rank, *columns = shapes[keys[right]]
        kernel = shapes[keys[core]][2:] if core in keys else ()
        if math.prod(inner) != rank or not (inner and columns):
            raise ValueError(f"The halves of {name} do not agree.")
        shape = rows, math.prod(columns) * math.prod(kernel)
        return Factor(keys[left], keys[right], keys.get(core), shape, rank, transposed)

    def lokr(w: str, core: str = "") -> Factor:
        return whole(w) if w in keys else product(f"{w}_a", f"{w}_b", core)

    kinds = {role.partition("_")[0] for role in keys}
    if "lokr" in kinds:
        return Update(name, keys, (lokr("lokr_w1"), lokr("lokr_w2", "lokr_t2")), is_kronecker=True)
    if "hada" in kinds:
        first, second = (product(f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in "12")
        if first.shape != second.shape:
            raise ValueError(f"The factors of {name} do not agree.")
        return Update(name, keys, (first, second))
    if kinds & {"down", "up"}:
        return Update(name, keys, (product("up", "down", "mid"),))
    if "diff" in keys and len(shapes[keys["diff"]]) > 1:
        return Update(name, keys, (whole("diff"),))
    vectors = [shapes[keys[role]] for role in ("diff", "diff_bias", "new_weight") if role in keys]
    if len(vectors) != len(keys) or any(len(shape) != 1 for shape in vectors):
        raise ValueError(f"{name} has no update.")
    return Update(name, keys)
