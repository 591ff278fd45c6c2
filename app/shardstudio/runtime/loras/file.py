"""A LoRA file's values, and how strongly its trainer ran each update. See docs/models.md."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardstudio.checkpoints.files.headers import read_entries, read_metadata
from shardstudio.checkpoints.loras.keys import Factor, Update, peft_config, updates_in
from shardstudio.checkpoints.loras.matching import TEXT_PREFIX
from shardstudio.errors import BadInput
from shardstudio.runtime.loras.layers import Delta, KroneckerDelta, Region, taken
from shardstudio.runtime.weights.files import MappedFile

Place = Callable[[torch.Tensor], torch.Tensor]  # copies a tensor to where it is kept
Settings = Mapping[str, Any]
_PEFT_DEFAULT = 8  # of the rank and of alpha
# These move a part of the model's own weights into the adapter before training.
_CHANGED_BASE = ("pissa", "olora", "corda", "lora_ga")
_UNREADABLE = (
    ValueError,
    TypeError,
    AttributeError,
    KeyError,
    ArithmeticError,
    RecursionError,
    re.error,
)
_ROUNDING = 0.01  # alpha is saved in 16 bits


class LoraFile:
    def __init__(self, path: Path) -> None:
        self._entries, self._file = read_entries(path), MappedFile(path)
        self.shapes = {key: entry.shape for key, entry in self._entries.items()}
        self._scales = _scales_of(path, updates_in(self.shapes)[0], self.tensor)

    def tensor(self, key: str) -> torch.Tensor:
        return self._file.tensor(self._entries[key])

    def delta(self, update: Update, region: Region, place: Place) -> Delta:
        scale = self.scale(update)
        if update.is_kronecker:
            outer, inner = (place(self._whole(factor)) for factor in update.factors)
            return KroneckerDelta(outer, inner, scale, region)
        factors = []
        for factor in update.factors:
            first, *others = self._matrices(factor)
            matrices = [taken(first, region.rows, 0), *others]
            # A LoRA of a plain model has no columns for an inpainting model's further channels.
            if missing := max(0, region.columns[-1].stop - matrices[-1].shape[1]):
                matrices[-1] = torch.nn.functional.pad(matrices[-1], (0, missing))
            matrices[-1] = taken(matrices[-1], region.columns, 1)
            factors.append([place(matrix) for matrix in matrices])
        return Delta(factors, scale)

    def scale(self, update: Update) -> float:
        return self._scales[update.name]

    def _matrices(self, factor: Factor) -> list[torch.Tensor]:
        left = self.tensor(factor.left).flatten(1)
        if factor.right is None:
            return [left]
        right = self.tensor(factor.right).flatten(1)
        if factor.core:
            core = self.tensor(factor.core).float()
            right = torch.einsum("ijhw,jc->ichw", core, right.float()).flatten(1)
        return [left.T if factor.left_transposed else left, right]

    def _whole(self, factor: Factor) -> torch.Tensor:
        first, *others = self._matrices(factor)
        return first.float() @ others[0].float() if others else first


def _scales_of(
    path: Path, updates: Sequence[Update], tensor: Callable[[str], torch.Tensor]
) -> dict[str, float]:
    """By each update's name, what it is multiplied by at weight 1."""
    notes = read_metadata(path)
    try:
        peft = _peft_settings(path, notes)
        kohya = _Kohya(notes, [update for update in updates if "alpha" in update.keys], tensor)
        scales = {
            update.name: kohya.scale(update) if "alpha" in update.keys else _of_peft(update, peft)
            for update in updates
        }
        is_readable = all(map(math.isfinite, scales.values()))
    except _UNREADABLE:
        is_readable = False
    if not is_readable:
        raise BadInput(
            f"The alpha or the PEFT settings of LoRA {path.name} cannot be read, and they say how "
            "strong it is. Download it again."
        )
    return scales


class _Kohya:
    """Files with an alpha for each layer: those of kohya, LyCORIS and OneTrainer."""

    def __init__(
        self, notes: Settings, updates: Sequence[Update], tensor: Callable[[str], torch.Tensor]
    ) -> None:
        self._tensor = tensor
        self._alphas = {u.name: tensor(u.keys["alpha"]).float().numpy().item() for u in updates}
        self._pairs = {(self._alphas[u.name], u.rank) for u in updates}
        arguments = _network_arguments(notes)
        self._splits_layers = _is_true(arguments.get("split_qkv"))
        self._is_stabilised = _is_true(arguments.get("rs_lora"))
        self._typed_alphas = _numbers(notes.get("ss_network_alpha"), arguments.get("conv_alpha"))
        self._typed_ranks = _numbers(notes.get("ss_network_dim"), arguments.get("conv_dim"))
        self._alphas_are_as_typed = all(
            _is_among(self._alphas[u.name], self._typed_alphas) for u in updates if u.rank
        )

    def scale(self, update: Update) -> float:
        alpha = self._alphas[update.name]
        if not update.rank:
            return self._of_whole_matrices(alpha) if update.is_kronecker else 1.0
        if alpha == 0:
            return 1.0
        # Later releases of LyCORIS save an alpha that has the root in it already.
        if self._is_stabilised and self._alphas_are_as_typed:
            return alpha / math.sqrt(update.rank)
        return alpha / self._trained_rank(update)

    def _of_whole_matrices(self, alpha: float) -> float:
        """LyCORIS sets such a LoKr's alpha to the rank that was typed."""
        for rank in self._typed_ranks if self._is_stabilised else ():
            if _is_among(alpha, [rank, rank**1.5]):
                return math.sqrt(rank)
        return 1.0

    def _trained_rank(self, update: Update) -> int:
        """split_qkv trains a LoRA for each of the joined layers, and saves them with one alpha."""
        shares = _joined_shares(update)
        if not shares or update.rank % len(shares):
            return update.rank
        alpha, rank = self._alphas[update.name], update.rank // len(shares)
        is_as_typed = not self._typed_alphas or _is_among(alpha, self._typed_alphas)
        # A converter from diffusers' layout joins layers too, but raises their alpha.
        has_one_alpha = (self._splits_layers and is_as_typed) or (alpha, rank) in self._pairs
        if has_one_alpha and _is_block_diagonal(self._tensor(update.keys["up"]), shares):
            return rank
        return update.rank


def _joined_shares(update: Update) -> list[int]:
    """The rows of each layer that a joined one of FLUX.1 holds. Empty for any other."""
    if "up" not in update.keys:
        return []
    rows, width = update.shape
    if update.flat_name.endswith("_qkv") and rows == 3 * width:
        return [width] * 3
    if update.flat_name.endswith("_linear1") and rows > 3 * width:
        return [*[width] * 3, rows - 3 * width]
    return []


def _is_block_diagonal(up: torch.Tensor, shares: list[int]) -> bool:
    return not any(
        block.float().any()
        for row, rows in enumerate(up.split(shares))
        for column, block in enumerate(rows.chunk(len(shares), dim=1))
        if row != column
    )


def _network_arguments(notes: Settings) -> Settings:
    """Tools that edit a file's notes may leave anything here."""
    try:
        arguments = json.loads(notes.get("ss_network_args", "{}"))
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _is_true(value: object) -> bool:
    return str(value).lower() == "true"


def _numbers(*values: object) -> list[float]:
    return [float(text) for text in map(str, values) if re.fullmatch(r"\d+(\.\d*)?", text)]


def _is_among(value: float, others: Sequence[float]) -> bool:
    return any(math.isclose(value, other, rel_tol=_ROUNDING) for other in others)


def _peft_settings(path: Path, notes: Settings) -> dict[str, dict[str, Any]]:
    """By component. diffusers keeps PEFT's settings in the file, and PEFT itself beside it."""
    settings: dict[str, dict[str, Any]] = {}
    if config := peft_config(path):
        settings[""] = dict(json.loads(config.read_bytes()))
    else:
        for key, value in json.loads(notes.get("lora_adapter_metadata", "{}")).items():
            component, _, name = key.rpartition(".")
            settings.setdefault(component, {})[name] = value
    for own in settings.values():
        if (start := str(own.get("init_lora_weights")).lower()).startswith(_CHANGED_BASE):
            raise BadInput(
                f"LoRA {path.name} was started with {start}, so it suits only the model that its "
                "training changed. Have PEFT convert it to a plain LoRA."
            )
    return settings


def _of_peft(update: Update, by_component: Mapping[str, Settings]) -> float:
    """Without settings, as from ai-toolkit and XLabs, alpha is the rank."""
    layer = update.unwrapped_name
    component, _, inner = layer.partition(".")
    if component in by_component:
        settings, layer = by_component[component], inner
    else:  # a converter may have changed the denoiser's prefix
        names = ("",) if TEXT_PREFIX.match(update.flat_name) else ("", "transformer", "unet")
        settings = next((by_component[name] for name in names if name in by_component), {})
    if not settings or not (update.rank or update.is_kronecker):
        return 1.0
    key = "lora_alpha" if "up" in update.keys else "alpha"  # LoHa and LoKr have the second
    alpha = _patterned(settings.get("alpha_pattern"), layer, settings.get(key, _PEFT_DEFAULT))
    rank = update.rank or _patterned(
        settings.get("rank_pattern"), layer, settings.get("r", _PEFT_DEFAULT)
    )
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _patterned(patterns: Mapping[str, float] | None, layer: str, default: float) -> float:
    """The first regular expression that matches the end of the layer's name decides."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.replace('_orig_mod.', '')})", layer):
            return value
    return default
