"""Finds a LoRA's family, and the layer for each update. A plan does so first, then the worker."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardstudio.checkpoints.loras.keys import Update, updates_in
from shardstudio.checkpoints.stack import Stack
from shardstudio.errors import BadInput, ModelError
from shardstudio.families import FAMILIES, NETWORK_CLASSES, Family, titles
from shardstudio.models.family import LoraRules
from shardstudio.models.network import Origin
from shardstudio.models.shapes import Shapes

TEXT_PREFIX = re.compile(r"(lora_te\d?|text_encoder(_2|s)?|te\d?|clip_[lg]|t5)_")
# Each line is a layer's name and the width of its input. A mark is one that no other family has.
_OTHERS = {
    r"joint_blocks_": "Stable Diffusion 3",
    r"blocks_\d+_(cross_attn_[qkvo]|ffn_0|ffn_net_0_proj) (1536|3072|5120)": "Wan",
    r"double_blocks_19_": "a Hunyuan model",
    r"temporal_transformer_blocks_|time_stack_|temp_attentions_|motion_modules_": "a video model",
    r"(put|up|down)_blocks_\w+_attn2_to_k (768|1024)": "Stable Diffusion 1.5 or 2",
}
_OTHER_METHODS = {".oft_": "OFT", ".a1.weight": "GLoRA", ".on_input": "IA3"}
_DENOISER_PREFIXES = (
    *("", "lora_unet_", "lora_transformer_", "lycoris_", "lycoris_unet_", "transformer_", "unet_"),
    *("diffusion_model_", "model_diffusion_model_", "pipe_dit_"),
)
_TEXT_PREFIXES = {
    "text_encoder": ("lora_te_", "lora_te1_", "te_", "te1_", "text_encoder_"),
    "text_encoder_2": ("lora_te2_", "te2_", "text_encoder_2_"),
}


def lora_families(name: str, shapes: Shapes) -> tuple[str, ...]:
    """Told without a model to hold it against. Raises ModelError if there is none."""
    updates, unread = updates_in(shapes)
    for mark, method in _OTHER_METHODS.items():
        if any(mark in key for key in unread):
            raise ModelError(
                f"LoRA {name} was trained with {method}, which is not supported. LoRA, LoCon, "
                "DoRA, LoHa and LoKr are."
            )
    if not updates:
        raise ModelError(
            f"LoRA {name} has no whole update of any layer: {unread[0]} lacks its other half, or "
            "is of a layout that is not known. Use another release of it."
        )
    named = {update.flat_name: update.shape for update in updates if update.factors}
    of_denoiser = {key: shape for key, shape in named.items() if not TEXT_PREFIX.match(key)}
    text = "\n".join(of_denoiser)
    sure = _sure_family(updates)
    if not re.search(r"(blocks?|layers)_", text):  # little to tell by
        return (sure.name,) if sure else tuple(family.name for family in FAMILIES)
    if fitting := [family for family in FAMILIES if family.lora_fits(of_denoiser)]:
        fitting = [family for family in fitting if family == sure] or fitting
        if len(fitting) == 1 and (fault := fitting[0].lora_fault(named)):
            raise ModelError(f"LoRA {name} {fault}")
        return tuple(family.name for family in fitting)
    lines = "\n".join(f"{layer} {shape[1]}" for layer, shape in of_denoiser.items())
    remedy = f"Choose one for {titles()}."
    for mark, title in _OTHERS.items():
        if re.search(mark, lines):
            raise ModelError(f"LoRA {name} was made for {title}, which is not supported. {remedy}")
    raise ModelError(
        f"LoRA {name} was made for another model, or has a layout that is not known. "
        f"One of its layers is {updates[-1].name}. {remedy}"
    )


def _is_in_block(flat_name: str) -> bool:
    """Of a denoiser."""
    has_number = re.search(r"block|(layers|refiner)_\d", flat_name)
    return bool(has_number) and not TEXT_PREFIX.match(flat_name)


def _sure_family(updates: Iterable[Update]) -> Family | None:
    """The one that a LoRA may be said to be for, since no other has those layers."""
    lines = "\n".join(f"{update.flat_name} {update.shape}" for update in updates if update.factors)
    return next((own for own in FAMILIES if re.search(own.lora_rules.sure_mark, lines)), None)


class Target(NamedTuple):
    component: str
    path: str
    origin: Origin  # the rows of the update that are this layer's
    shape: tuple[int, ...]  # of its weight
    table: str = ""  # the name of a parameter that is no weight, if the update is for that


Placed = list[tuple[Update, list[Target]]]


@dataclass(frozen=True)
class Match:
    placed: Placed
    left_out: list[str]  # keys of the file
    doubt: str | None  # why it may be for another family
    rules: LoraRules


def _targets(
    component: str, layout: Shapes, origins: Mapping[str, list[Origin]]
) -> Iterator[tuple[str, Target]]:
    """With each name for it. A tool that extracts differences names whole tensors."""
    for key, shape in layout.items():
        path, _, attribute = key.rpartition(".")
        for origin in origins[path] if path and attribute != "bias" else ():
            target = Target(component, path, origin, tuple(shape))
            if attribute != "weight":
                yield key if origin.name == path else origin.name, target._replace(table=attribute)
                continue
            yield origin.name, target
            if len(shape) == 1:
                yield f"{origin.name}.scale", target


def _without_repeats(placed: Placed) -> tuple[Placed, list[str]]:
    """Some files have each update twice: under diffusers' name, and under the original one."""
    own = {t[:2] for u, targets in placed for t in targets if u.factors and t.origin.name == t.path}
    kept, repeated = [], list[str]()
    for update, targets in placed:
        if update.factors and all(t[:2] in own and t.origin.name != t.path for t in targets):
            repeated += update.keys.values()
        else:
            kept.append((update, targets))
    return kept, repeated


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
            for layer, target in _targets(component, layout, network.origins(layout)):
                named[layer.replace(".", "_")].append(target)
            self._named[component] = dict(named)

    def match(self, name: str, shapes: Shapes) -> Match:
        """Raises BadInput for a LoRA that was made for another model."""
        families = lora_families(name, shapes)
        updates, left_out = updates_in(shapes)
        if self._family.name not in families and (family := _sure_family(updates)):
            raise self._refusal(name, f"it is for {family.title}")
        placed: Placed = []
        for update in updates:
            targets = next(self._candidates(update.flat_name), None)
            if targets and self._fits(name, update, targets[0], shapes):
                is_table = bool(targets[0].table)  # which is changed as a vector is
                placed.append((replace(update, factors=()) if is_table else update, targets))
            # Only blocks count: a LoRA for dev suits schnell, which has no guidance embedding.
            elif not targets and _is_in_block(update.flat_name):
                raise self._unknown_layer(name, update.name)
            else:
                left_out += update.keys.values()
        if not placed:
            raise self._unknown_layer(name, f"for {left_out[0]}, nor for the rest")
        layers = {targets[0].path: targets[0].shape for _, targets in placed}
        doubt = self._family.lora_doubt(layers) if len(families) > 1 else None
        if self._family.name not in families:
            others = titles(tuple(family for family in FAMILIES if family.name in families))
            doubt = f"changes only layers that {others} has too"
        placed, repeated = _without_repeats(placed)
        return Match(placed, left_out + repeated, doubt, self._family.lora_rules)

    def _candidates(self, flat_name: str) -> Iterator[list[Target]]:
        for component, named in self._named.items():
            for prefix in self._prefixes[component]:
                if flat_name.startswith(prefix) and flat_name[len(prefix) :] in named:
                    yield named[flat_name[len(prefix) :]]

    def _fits(self, name: str, update: Update, target: Target, shapes: Shapes) -> bool:
        """False for a layer that takes no such update. A wrong shape refuses the whole file."""
        rows, columns = target.origin.total_rows, math.prod(target.shape[1:])
        if target.table:
            diff = shapes[update.keys["diff"]] if update.keys.keys() == {"diff"} else ()
            return math.prod(diff) == math.prod(target.shape)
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
        is_first_layer = re.fullmatch(self._family.lora_rules.first_layer, target.path)
        if is_first_layer and update.shape[0] == rows:
            if update.shape[1] > columns:
                raise BadInput(
                    f"LoRA {name} was made for a model with more input channels. One for Flux Fill "
                    "needs a Fill model, and one for SDXL inpainting an inpainting model."
                )
            columns = update.shape[1]
        if update.shape != (rows, columns):
            raise self._refusal(name, f"{update.name} is {update.shape}, not {(rows, columns)}")
        if "magnitude" in update.keys:
            magnitude = shapes[update.keys["magnitude"]]
            channels = columns // math.prod(target.shape[2:])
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
