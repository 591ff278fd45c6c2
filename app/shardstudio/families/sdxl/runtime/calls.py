"""Which of diffusers' pipelines does each of SDXL's jobs, and with which arguments."""

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import InpaintInputs
from shardstudio.runtime.pipelines import Call


def inpaint(stack: Stack, inputs: InpaintInputs) -> Call:
    arguments = {"image": inputs.image, "mask_image": inputs.mask, "strength": inputs.strength}
    arguments["guidance_scale"] = inputs.guidance
    return Call(diffusers.StableDiffusionXLInpaintPipeline, arguments)
