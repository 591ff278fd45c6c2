"""Finds the layer for each update of a LoRA. A plan does so first, and then the worker."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardstudio.checkpoints.loras.keys import Update, updates_in
from shardstudio.checkpoints.loras.kinds import TEXT_PREFIX, lora_families, sure_family
from shardstudio.checkpoints.stack import Stack
from shardstudio.errors import BadInput
from shardstudio.families import NETWORK_CLASSES
from shardstudio.models.family import LoraRules
from shardstudio.models.network import Origin
from shardstudio.models.shapes import Shapes

_DENOISER_PREFIXES = (
    *("", "lora_unet_", "lora_transformer_", "lycoris_", "lycoris_unet_", "transformer_", "unet_"),
    *("diffusion_model_", "model_diffusion_model_"),
)
_TEXT_PREFIXES = {
    "text_encoder": ("lora_te_", "lora_te1_", "te_", "te1_", "text_encoder_"),
    "text_encoder_2": ("lora_te2_", "te2_", "text_encoder_2_"),
}


class Target(NamedTuple):
    component: str
    path: str
    origin: Origin  # the rows of the update that are this layer's
    shape: tuple[int, ...]  # of its weight


@dataclass(frozen=True)
class Match:
    placed: list[tuple[Update, list[Target]]]
    left_out: list[str]  # keys of the file
    doubt: str | None  # why it may be for another family
    rules: LoraRules


class Layers:
    """Every name by which a LoRA may mean a layer of one model."""

    def __init__(self, stack: Stack, layouts: Mapping[str, Shapes]) -> None:
        self._family, self._layouts = stack.family, layouts
        self._named: dict[str, dict[str, list[Target]]] = {}
        self._prefixes: dict[str, tuple[str, ...]] = {}
        for component in (stack.denoiser, *stack.text_encoders):
            layout, named = layouts[component], defaultdict(list)
            network = NETWORK_CLASSES[stack.networks[component].class_name]
            usual = _TEXT_PREFIXES.get(component, _DENOISER_PREFIXES)
            self._prefixes[component] = (*usual, *network.lora_prefixes)
            for path, own in network.origins(layout).items():
                for origin in own if f"{path}.weight" in layout else ():
                    target = Target(component, path, origin, tuple(layout[f"{path}.weight"]))
                    named[origin.name.replace(".", "_")].append(target)
            self._named[component] = dict(named)

    def match(self, name: str, shapes: Shapes) -> Match:
        """Raises BadInput for a LoRA that was made for another model."""
        families = lora_families(name, shapes)
        updates, left_out = updates_in(shapes)
        if self._family.name not in families and (family := sure_family(updates)):
            raise self._refusal(name, f"it is for {family.title}")
        placed = []
        for update in updates:
            targets = next(self._candidates(update.flat_name), None)
            if targets and self._fits(name, update, targets[0], shapes):
                placed.append((update, targets))
            # Only blocks count: a LoRA for dev suits schnell, which has no guidance embedding.
            elif not targets and "block" in update.name and not TEXT_PREFIX.match(update.flat_name):
                raise self._unknown_layer(name, update.name)
            else:
                left_out += update.keys.values()
        if not placed:
            raise self._unknown_layer(name, f"for {left_out[0]}, nor for the rest")
        layers = {targets[0].path: targets[0].shape for _, targets in placed}
        doubt = self._family.lora_doubt(layers) if len(families) > 1 else None
        return Match(placed, left_out, doubt, self._family.lora_rules)

    def _candidates(self, flat_name: str) -> Iterator[list[Target]]:
        for component, named in self._named.items():
            for prefix in self._prefixes[component]:
                if flat_name.startswith(prefix) and flat_name[len(prefix) :] in named:
                    yield named[flat_name[len(prefix) :]]

    def _fits(self, name: str, update: Update, target: Target, shapes: Shapes) -> bool:
        """False for a layer that takes no such update. A wrong shape refuses the whole file."""
        rows, columns = target.origin.total_rows, math.prod(target.shape[1:])
        has_bias = f"{target.path}.bias" in self._layouts[target.component]
        is_embedding = any(
            word in target.path for word in ("embeddings.", "shared", "embed_tokens")
        )
        if update.keys.keys() & {"up_bias", "diff_bias"} and not has_bias:
            return False
        vectors = update.keys.keys() & {"up_bias", "diff_bias", "new_weight"}
        if not update.factors:
            vectors = set(update.keys)
        if any(shapes[update.keys[role]] != (rows,) for role in vectors):
            raise self._refusal(name, f"{update.name} has another width")
        if not update.factors:
            return len(target.shape) == 1 or update.keys.keys() == {"diff_bias"}
        if is_embedding or len(target.shape) == 1 or "relative_attention" in target.path:
            return False
        if (
            re.fullmatch(self._family.lora_rules.first_layer, target.path)
            and update.shape[0] == rows
        ):
            if update.shape[1] > columns:
                raise BadInput(
                    f"LoRA {name} was made for a model with more input channels. One for Flux Fill "
                    "needs a Fill model, and one for SDXL inpainting an inpainting model."
                )
            columns = update.shape[1]
        if update.shape != (rows, columns):
            raise self._refusal(name, f"{update.name} is {update.shape}, not {(rows, columns)}")
        if "magnitude" in update.keys:
            magnitude, channels = (
                shapes[update.keys["magnitude"]],
                columns // math.prod(target.shape[2:]),
            )
            if math.prod(magnitude) != (channels if update.scales_inputs(shapes) else rows):
                raise self._refusal(name, f"the DoRA scales of {update.name} are {magnitude}")
        return True

    def _unknown_layer(self, name: str, layer: str) -> BadInput:
        return BadInput(
            f"LoRA {name} was made for another model, or has a layout that is not known: this "
            f"model has no layer {layer}. Choose one for {self._family.title}."
        )

    def _refusal(self, name: str, fault: str) -> BadInput:
        return BadInput(
            f"LoRA {name} was made for another model: {fault}. Choose one for "
            f"{self._family.title}, and for a model of this size."
        )
