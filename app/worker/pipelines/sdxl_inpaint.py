"""SDXL inpainting, with a 9-channel UNet or an ordinary 4-channel one."""

from typing import Any

import diffusers

from app.checkpoints import Stack
from app.prepared import InpaintInputs

_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "dpm++-2m": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": False}),
    "dpm++-2m-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "ddim": ("DDIMScheduler", {"clip_sample": False, "set_alpha_to_one": False}),
    "unipc": ("UniPCMultistepScheduler", {}),
}


def pipeline_class(stack: Stack, inputs: InpaintInputs) -> type:
    return diffusers.StableDiffusionXLInpaintPipeline


def arguments(pipe: Any, inputs: InpaintInputs) -> dict[str, Any]:
    if inputs.sampler != "default":
        class_name, options = _SAMPLERS[inputs.sampler]
        pipe.scheduler = getattr(diffusers, class_name).from_config(
            pipe.scheduler.config, **options
        )
    return {"image": inputs.image, "mask_image": inputs.mask, "strength": inputs.strength}
