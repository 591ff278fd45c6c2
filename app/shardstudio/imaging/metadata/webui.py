"""Reads the `parameters` text of Automatic1111, Forge and the tools that copy its layout."""

import json
import re

from shardstudio.imaging.metadata.foreign import ENCODERS, Foreign, listed, number

_MOST_LETTERS = 2**20
_NEGATIVE = "Negative prompt:"
# Anchored at a comma and possessive, so that a hostile line takes linear time.
_FIELD = re.compile(r'(?:^|(?<=,)) *+(\w[\w \-/]*+): *+("(?:\\.|[^\\"])*+"|[^,]*+)')
_OLD_SAMPLER = re.compile(r"(.+) (Karras|Exponential|SGM ?Uniform)")
_AUTOMATIC = {"DPM++ 2M": "karras", "DPM++ SDE": "karras", "DPM++ 2M SDE": "exponential"}
_SCHEDULES = {"": "normal", "uniform": "normal", "sgmuniform": "sgm_uniform"}
_HIRES = ("Hires ", "First pass size")
_MASK = ("Mask blur", "Mask mode", "Masked ", "Inpaint area")
# By how the names of their fields start.
_FEATURES = {
    "Hires fix": _HIRES,
    "The refiner": ("Refiner",),
    "ADetailer": ("ADetailer",),
    "Face restoration": ("Face restoration",),
    "The variation seed": ("Variation seed", "Seed resize"),
    "Textual inversion": ("TI",),
}
# These describe the files, the program or its noise, which has a note of its own.
_NO_SETTING = re.compile(
    r"(?i).*hash(es)?|Version|App|User|Created Date|Civitai .*|RNG|ENSD|Diffusion in Low Bits"
)


def read_parameters(text: str) -> Foreign | None:
    """None if the text does not have that layout."""
    if len(text) > _MOST_LETTERS:
        return None
    lines = [line.strip() for line in text.strip().split("\n")]
    # Some extensions add lines after the settings.
    starts = (index for index, line in enumerate(lines) if line.startswith("Steps: "))
    last = max(starts, default=len(lines) - 1)
    fields = {name: _unquoted(value.strip()) for name, value in _FIELD.findall(lines[last])}
    if not fields.keys() & {"Steps", "Sampler", "CFG scale", "Seed"}:
        return None
    found = Foreign(_tool(fields))
    _read_prompts(found, lines[:last])
    _read_models(found, fields)
    _read_sampling(found, fields)
    _note_the_rest(found, fields)
    return found


def _unquoted(value: str) -> str:
    try:
        return json.loads(value) if value.startswith('"') else value
    except ValueError:
        return value


def _tool(fields: dict[str, str]) -> str:
    is_forge = fields.get("Version", "").startswith(("f", "neo"))
    return "Forge" if is_forge or "Distilled CFG Scale" in fields else "Automatic1111"


def _read_prompts(found: Foreign, lines: list[str]) -> None:
    split = next((i for i, line in enumerate(lines) if line.startswith(_NEGATIVE)), len(lines))
    negative = (line.removeprefix(_NEGATIVE).strip() for line in lines[split:])
    found.prompt, found.negative_prompt = "\n".join(lines[:split]), "\n".join(negative)
    if re.search(r"\bAND\b|(?<!\\)\[[^\[\]:|]*+[:|][^\[\]]*+\]", "\n".join(lines)):
        found.notes.append("AND, [from:to:when] and [one|other] do not mix or switch prompts here.")


def _read_models(found: Foreign, fields: dict[str, str]) -> None:
    """Like ``_read_sampling``, it takes the fields that it reads out of ``fields``."""
    found.model = fields.pop("Model", "")
    if "Distilled CFG Scale" in fields or "FLUX" in fields.get("Civitai resources", ""):
        found.kind = "flux"
    if (vae := fields.pop("VAE", "None")) not in ("None", "Automatic"):
        found.parts.append((vae, ("vae",)))
    # Forge lists the VAE and the text encoders in any order.
    for name in [name for name in fields if re.fullmatch(r"Module \d+", name)]:
        found.parts.append((fields.pop(name), ("vae", *ENCODERS)))


def _read_sampling(found: Foreign, fields: dict[str, str]) -> None:
    found.steps, found.cfg, found.distilled_guidance, found.seed, strength = (
        number(fields.pop(name, None))
        for name in ("Steps", "CFG scale", "Distilled CFG Scale", "Seed", "Denoising strength")
    )
    if not any(name.startswith(_HIRES) for name in fields):  # else it is the second pass's
        found.strength = strength
    found.clip_skip = number(fields.pop("Clip skip", None))
    found.has_mask = any(name.startswith(_MASK) for name in fields)
    if size := fields.pop("Size", ""):
        width, _, height = size.partition("x")
        found.size = number(width), number(height)
    found.sampler, schedule = fields.pop("Sampler", ""), fields.pop("Schedule type", "")
    if old := _OLD_SAMPLER.fullmatch(found.sampler):
        found.sampler, schedule = old.groups()
    schedule = schedule.lower().replace(" ", "_")
    if schedule == "automatic":
        schedule = _AUTOMATIC.get(found.sampler, "normal")
    found.schedule = _SCHEDULES.get(schedule, schedule)


def _note_the_rest(found: Foreign, fields: dict[str, str]) -> None:
    if any(name.startswith("ControlNet") for name in fields):
        found.had_controls()
    rest = [name for name in fields if not name.startswith("ControlNet")]
    for feature, starts in _FEATURES.items():
        if any(name.startswith(starts) for name in rest):
            found.lacks(feature)
            rest = [name for name in rest if not name.startswith(starts)]
    if rest := [name for name in rest if not _NO_SETTING.fullmatch(name)]:
        found.notes.append(f"These settings have no match here, and are left out: {listed(rest)}.")
