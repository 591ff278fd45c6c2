"""SDXL's samplers: diffusers' class for each, and the names that other tools give it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

SamplerName = Literal[
    "default",
    "euler",
    "euler-a",
    "euler-trailing",
    "dpm++-2m",
    "dpm++-2m-karras",
    "dpm++-2m-sde",
    "dpm++-2m-sde-karras",
    "dpm++-sde",
    "dpm++-sde-karras",
    "ddim",
    "unipc",
    "lcm",
]
USUAL_CLIP_SKIP = 2  # counted from the last layer, as Forge and ComfyUI do
Schedule = Literal["normal", "karras", "sgm_uniform"]  # as ComfyUI names them


@dataclass(frozen=True)
class Sampler:
    class_name: str
    webui_name: str  # in Automatic1111 and Forge
    comfy_name: str
    schedule: Schedule = "normal"
    options: Mapping[str, Any] = field(default_factory=dict)


def _dpm(class_name: str, webui_name: str, comfy_name: str) -> dict[str, Sampler]:
    name = webui_name.lower().replace(" ", "-")
    algorithm = "sde-dpmsolver++" if "SDE" in webui_name else "dpmsolver++"

    def with_schedule(schedule: Schedule) -> Sampler:
        options = {"algorithm_type": algorithm, "use_karras_sigmas": schedule == "karras"}
        return Sampler(class_name, webui_name, comfy_name, schedule, options)

    return {name: with_schedule("normal"), f"{name}-karras": with_schedule("karras")}


# "default" is the model's own scheduler, so it has no entry.
SAMPLERS = {
    "euler": Sampler("EulerDiscreteScheduler", "Euler", "euler"),
    "euler-a": Sampler("EulerAncestralDiscreteScheduler", "Euler a", "euler_ancestral"),
    "euler-trailing": Sampler(
        "EulerDiscreteScheduler",
        "Euler",
        "euler",
        "sgm_uniform",
        {"timestep_spacing": "trailing", "use_karras_sigmas": False},
    ),
    **_dpm("DPMSolverMultistepScheduler", "DPM++ 2M", "dpmpp_2m"),
    **_dpm("DPMSolverMultistepScheduler", "DPM++ 2M SDE", "dpmpp_2m_sde"),
    **_dpm("DPMSolverSinglestepScheduler", "DPM++ SDE", "dpmpp_sde"),
    "ddim": Sampler(
        "DDIMScheduler", "DDIM", "ddim", options={"clip_sample": False, "set_alpha_to_one": False}
    ),
    "unipc": Sampler("UniPCMultistepScheduler", "UniPC", "uni_pc"),
    "lcm": Sampler("LCMScheduler", "LCM", "lcm"),
}

_SCHEDULE_NAMES = {"normal": "", "karras": "Karras", "sgm_uniform": "SGM Uniform"}


def by_any_name(text: str) -> str:
    """Our name for "DPM++ 2M Karras", "Euler a" or "dpmpp_2m". Any other text is only lowered."""
    for name, sampler in SAMPLERS.items():
        schedule = _SCHEDULE_NAMES[sampler.schedule]
        spellings = name, sampler.webui_name + schedule, sampler.comfy_name + schedule
        if letters(text) in map(letters, spellings):
            return name
    return text.lower()


def letters(sampler: str) -> str:
    """ComfyUI's ``_gpu`` samplers differ only in where they draw their noise."""
    return re.sub(r"[ _-]", "", sampler.lower().removesuffix("_gpu"))
