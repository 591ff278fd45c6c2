"""Which family a LoRA is for, without a model to hold it against."""

import re
from collections.abc import Iterable

from shardstudio.checkpoints.loras.keys import Update, updates_in
from shardstudio.errors import ModelError
from shardstudio.families import FAMILIES, Family, titles
from shardstudio.models.shapes import Shapes

TEXT_PREFIX = re.compile(r"(lora_te\d?|text_encoder(_2|s)?|te\d?|clip_[lg]|t5)_")
# Each line is a layer's name and the width of its input. A mark is one that no other family has.
_OTHERS = {
    r"joint_blocks_": "Stable Diffusion 3",
    r"transformer_blocks_59_\w+ 3072|transformer_blocks_\d+_(img|txt)_m": "Qwen-Image",
    r"(txt|text_)fusion_|blocks_\d+_attn_w[qkv] 6144": "Krea 2",
    r"blocks_\d+_(cross_attn_[qkvo]|ffn_0|ffn_net_0_proj) (1536|3072|5120)": "Wan",
    r"double_blocks_19_": "a Hunyuan model",
    r"layers_\d+_attention_\w+ 3840": "Z-Image",
    r"temporal_transformer_blocks_|time_stack_|temp_attentions_|motion_modules_": "a video model",
    r"(put|up|down)_blocks_\w+_attn2_to_k (768|1024)": "Stable Diffusion 1.5 or 2",
}
_OTHER_METHODS = {".oft_": "OFT", ".a1.weight": "GLoRA", ".on_input": "IA3"}


def lora_families(name: str, shapes: Shapes) -> tuple[str, ...]:
    """Raises ModelError if there is none."""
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
    if not re.search(r"(blocks?|layers)_", text):  # too little to tell by
        return tuple(family.name for family in FAMILIES)
    if fitting := [family for family in FAMILIES if family.lora_fits(of_denoiser)]:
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


def sure_family(updates: Iterable[Update]) -> Family | None:
    """The one that a LoRA may be said to be for, since no other has those layers."""
    lines = "\n".join(f"{update.flat_name} {update.shape}" for update in updates if update.factors)
    return next((own for own in FAMILIES if re.search(own.lora_rules.sure_mark, lines)), None)
