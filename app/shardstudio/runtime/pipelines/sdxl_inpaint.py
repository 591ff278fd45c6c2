"""SDXL inpainting, with a 9-channel UNet or an ordinary 4-channel one."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import InpaintInputs
from shardstudio.runtime import schedulers


def pipeline_class(stack: Stack, inputs: InpaintInputs) -> type:
    return diffusers.StableDiffusionXLInpaintPipeline


def arguments(pipe: Any, inputs: InpaintInputs) -> dict[str, Any]:
    if inputs.sampler != "default":
        pipe.scheduler = schedulers.replacement(inputs.sampler, pipe.scheduler)
    return {"image": inputs.image, "mask_image": inputs.mask, "strength": inputs.strength}
