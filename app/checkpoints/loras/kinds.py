"""Which family a LoRA is for, without a model to hold it against."""

import re

from app.checkpoints.loras.keys import updates_in
from app.errors import ModelError
from app.families import FAMILIES
from app.families.family import Shapes

TEXT_PREFIX = re.compile(r"(lora_te\d?|text_encoder(_2|s)?|te\d?|clip_[lg]|t5)_")
_OTHERS = {
    r"joint_blocks": "Stable Diffusion 3",
    r"transformer_blocks_59_|transformer_blocks_\d+_(img|txt)_m": "Qwen-Image",
    r"(?<!transformer_)blocks_\d+_(cross_attn|attn2)": "Wan",
    r"double_blocks_19_": "HunyuanVideo",
    r"layers_\d+_(attention|adaLN)": "Z-Image",
    r"(put|up|down)_blocks_": "Stable Diffusion 1.5 or 2",
}
_CONTROL_FIRST_LAYER = 3072, 128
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
    if families := tuple(family.name for family in FAMILIES if family.lora_fits(of_denoiser)):
        firsts = (shape for key, shape in named.items() if key.endswith(("img_in", "x_embedder")))
        if families == ("flux",) and _CONTROL_FIRST_LAYER in firsts:
            raise ModelError(
                f"LoRA {name} is one of the Flux Control LoRAs (Canny and Depth), which are not "
                "supported. Use a ControlNet."
            )
        return families
    other = next((title for mark, title in _OTHERS.items() if re.search(mark, text)), None)
    raise ModelError(
        f"LoRA {name} was made for {other or 'another model'}, which is not supported. Choose one "
        "for SDXL, FLUX.1 or FLUX.2 klein."
    )
