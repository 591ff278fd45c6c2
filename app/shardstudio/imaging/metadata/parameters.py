"""Writes a record as the `parameters` text, so that Automatic1111 and Forge read it rightly."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardstudio.requests.samplers import SAMPLERS, USUAL_CLIP_SKIP

_SCHEDULE_TYPES = {"normal": "Uniform", "karras": "Karras", "sgm_uniform": "SGM Uniform"}


def parameters_text(record: Mapping[str, Any], earlier: str = "") -> str:
    """``earlier`` is the text of a picture that was only enlarged, which still holds for it."""
    if is_only_enlarged(record):
        if not re.search("(?m)^Steps: ", earlier):
            return f"{_prompt(record['prompt'], True)}\n{_listed(_enlarging(record))}".lstrip()
        return f"{earlier.rstrip()}, {_listed(_enlarging(record))}"
    components = record.get("run", {}).get("dtypes", {})
    is_sdxl = "unet" in components if components else record["pipeline"] == "inpaint"
    # FLUX.1, the one transformer with two text encoders. For all others, guidance is real CFG.
    is_distilled = not is_sdxl and (not components or "text_encoder_2" in components)
    sampler, schedule = _sdxl_sampler(record.get("sampler")) if is_sdxl else ("Euler", "Simple")
    clip_skip = record.get("clip_skip", USUAL_CLIP_SKIP)
    fields = {
        "Steps": record["steps"],
        "Sampler": sampler,
        "Schedule type": schedule,
        "CFG scale": 1 if is_distilled else max(1, record["guidance"]),  # below 1 it is off
        "Distilled CFG Scale": record["guidance"] if is_distilled else None,
        "Seed": record["seed"],
        "Size": "{}x{}".format(*record.get("result_size", record["size"])),
        "Model": record["model"],
        "Denoising strength": record.get("strength"),
        **_enlarging(record),
        "Clip skip": clip_skip if clip_skip > USUAL_CLIP_SKIP else None,
    }
    for index, control in enumerate(record.get("controls", ())):
        fields[f"ControlNet {index}"] = (
            "Module: {preprocess}, Model: {controlnet}, Weight: {scale}, "
            "Guidance Start: {start}, Guidance End: {end}".format(**control)
        )
    emphasis = is_sdxl and record.get("emphasis", False)
    lines = [_prompt(record["prompt"], emphasis) + "".join(map(_tag, record["loras"]))]
    if record.get("negative_prompt"):
        lines.append(f"Negative prompt: {_prompt(record['negative_prompt'], emphasis)}")
    lines.append(_listed(fields))
    return "\n".join(lines).replace("\0", "")


def is_only_enlarged(record: Mapping[str, Any]) -> bool:
    return "scale" in record and record.get("strength") == 0


def _enlarging(record: Mapping[str, Any]) -> dict[str, object]:
    if "scale" not in record:
        return {}
    upscaler = record["upscaler"] or "Lanczos"
    return {"Postprocess upscale by": record["scale"], "Postprocess upscaler": upscaler}


def _listed(fields: Mapping[str, object]) -> str:
    given = ((name, value) for name, value in fields.items() if value is not None)
    return ", ".join(f"{name}: {_quoted(value)}" for name, value in given)


def _sdxl_sampler(name: str | None) -> tuple[str | None, str | None]:
    """A record does not say which scheduler a model came with, so "default" gets no name."""
    if (sampler := SAMPLERS.get(name or "default")) is None:
        return None, None
    # "Automatic" would be read as Karras for DPM++ 2M, so the schedule is always named.
    return sampler.webui_name, _SCHEDULE_TYPES[sampler.schedule]


def _prompt(text: str, emphasis: bool) -> str:
    """Only brackets have an escape there. The other changes give CLIP the same tokens."""
    text = text.replace("\0", "")
    if not emphasis:
        text = re.sub(r"[\\()\[\]]", r"\\\g<0>", text)
        text = re.sub(r"\bBREAK\b", "break", text)
    text = re.sub(r"\bAND\b", "and", text)
    return re.sub(r"(?m)^([^\S\n]*(?:Negative prompt|Steps)):", r"\1 :", text)


def _tag(lora: Mapping[str, Any]) -> str:
    stem = re.sub(r"(?i)\.(safetensors|sft)$", "", re.split(r"[/\\]", lora["name"])[-1])
    name = re.sub(r"[:<>\n]", "_", stem)  # these would end the tag
    return f" <lora:{name}:{lora['weight']}>"


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if any(c in text for c in ',:\n"') else text
