"""Reads the `invokeai_metadata` text of InvokeAI 3 and later."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardstudio.imaging.metadata.foreign import ENCODERS, Foreign

TOOL = "InvokeAI"
# Its other texts: the node editor's two, and those of version 2 and before.
UNREAD = ("invokeai_graph", "invokeai_workflow", "sd-metadata", "Dream")
_MOST_LETTERS = 2**20
_KINDS = {"sdxl": "sdxl", "flux": "flux", "flux2": "flux2"}  # by its model's base
_VAE_KEYS = ("vae", "qwen_image_vae")
_ENCODER_KEYS = (
    *("t5_encoder", "clip_embed_model"),
    *("qwen3_encoder", "qwen3_vl_encoder", "qwen_image_qwen_vl_encoder"),
)
_FEATURES = {
    "refiner_model": "The refiner",
    "hrf_enabled": "Hires fix",
    "ipAdapters": "IP-Adapter",
    "ref_images": "A reference picture",
    "cfg_rescale_multiplier": "CFG rescaling",
    "z_image_seed_variance_enabled": "Seed variance",
    "krea2_seed_variance_enabled": "Seed variance",
    "krea2_rebalance_enabled": "Rebalancing the prompt",
    "seamless_x": "Seamless tiling",
    "seamless_y": "Seamless tiling",
}
# Its weights are word+, word--, (some words)++ and (some words)1.3.
_SIGNS = r"(?:\++|-+)(?![\w+-])"
_NUMBER = r"\d*+\.\d++|\d++"
_TOKEN = re.compile(
    rf"\\[()]|\)(?P<weight>{_NUMBER}|{_SIGNS})?|(?P<word>\w++)(?P<signs>{_SIGNS})?|.", re.DOTALL
)
_UP, _DOWN, _MOST_SIGNS = 1.1, 0.9, 20


def read_metadata(text: str) -> Foreign | None:
    """None if the text is not such an object."""
    try:
        fields = json.loads(text) if len(text) <= _MOST_LETTERS else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or not fields.keys() & {"positive_prompt", "steps", "seed"}:
        return None
    found = Foreign(TOOL)
    _read_models(found, fields)
    _read_prompts(found, fields)
    _read_sampling(found, fields)
    for key, feature in _FEATURES.items():
        if fields.get(key) and not (key == "ref_images" and found.has_references):
            found.lacks(feature)
    if any(fields.get(key) for key in ("controlnets", "t2iAdapters", "control_layers")):
        found.had_controls()
    return found


def _text(holder: object, *keys: str) -> str:
    values = (holder.get(key) for key in keys) if isinstance(holder, dict) else ()
    return next((value for value in values if isinstance(value, str)), "")


def _name(model: object) -> str:
    return _text(model, "name", "model_name")


def _read_models(found: Foreign, fields: Mapping[str, Any]) -> None:
    found.model = _name(fields.get("model"))
    found.family = _text(fields.get("model"), "base", "base_model")
    found.kind = _KINDS.get(found.family)
    # For the others, a reference is an IP-Adapter's or Redux's.
    found.has_references = found.family.startswith("qwen") and bool(fields.get("ref_images"))
    parts = dict.fromkeys(_VAE_KEYS, ("vae",)) | dict.fromkeys(_ENCODER_KEYS, ENCODERS)
    found.parts = [
        (name, kinds) for key, kinds in parts.items() if (name := _name(fields.get(key)))
    ]
    for lora in fields["loras"] if isinstance(fields.get("loras"), list) else ():
        if isinstance(lora, dict) and (name := _name(lora.get("model") or lora.get("lora"))):
            found.loras.append((name, lora.get("weight")))


def _read_prompts(found: Foreign, fields: Mapping[str, Any]) -> None:
    prompt, negative = _text(fields, "positive_prompt"), _text(fields, "negative_prompt")
    if _text(fields, "positive_style_prompt") not in ("", prompt):
        found.lacks("The separate style prompt")
    if found.family and not found.family.startswith("sd"):  # only those read weights
        found.prompt, found.negative_prompt = (
            re.sub(r"[\\()\[\]]", r"\\\g<0>", text) for text in (prompt, negative)
        )
        return
    found.prompt, found.negative_prompt = _with_our_weights(prompt), _with_our_weights(negative)
    if re.search(r"\)\.(and|blend|swap)\(", prompt + negative):
        found.notes.append(".and(), .blend() and .swap() do not mix prompts here.")


def _with_our_weights(prompt: str) -> str:
    pieces: list[str] = []
    opened: list[int] = []
    for token in _TOKEN.finditer(prompt):
        text = token[0]
        if text == "(":
            opened.append(len(pieces))
        if text.startswith(")") and opened:
            start = opened.pop()
            if token["weight"]:
                pieces[start] = "("
                pieces.append(f":{_factor(token['weight'])})")
                continue
        if token["signs"]:
            pieces.append(f"({token['word']}:{_factor(token['signs'])})")
        else:
            pieces.append(f"\\{text}" if text[0] in "()[]" else text)
    return re.sub(r"\bBREAK\b", "break", "".join(pieces))


def _factor(weight: str) -> str:
    if weight[0] not in "+-":
        return weight
    return f"{(_UP if weight[0] == '+' else _DOWN) ** min(len(weight), _MOST_SIGNS):.3g}"


def _read_sampling(found: Foreign, fields: Mapping[str, Any]) -> None:
    found.steps, found.seed = fields.get("steps"), fields.get("seed")
    found.cfg, found.distilled_guidance = fields.get("cfg_scale"), fields.get("guidance")
    if "width" in fields and "height" in fields:
        found.size = fields["width"], fields["height"]
    scheduler, mode = _text(fields, "scheduler"), _text(fields, "generation_mode")
    found.sampler = scheduler.removesuffix("_k")
    found.schedule = "karras" if scheduler.endswith("_k") else "normal"
    if isinstance(skipped := fields.get("clip_skip"), int) and skipped:
        found.clip_skip = skipped + 1  # it counts the layers that are left out
    found.has_mask = mode.endswith(("inpaint", "outpaint"))
    found.strength = None if mode.endswith("txt2img") else fields.get("strength")
