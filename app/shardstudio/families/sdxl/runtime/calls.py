"""Which of diffusers' pipelines does each of SDXL's jobs, and with which arguments."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.families.sdxl.files import UNION
from shardstudio.requests.prepared import DrawInputs, InpaintInputs
from shardstudio.runtime.controlnets import control_arguments
from shardstudio.runtime.pipelines import Call

# The part that lists a lone ControlNet twice, since diffusers wants one net for each control. Its
# Union can take two controls in one call, but then steers outside their start and end.
TWICE = "controlnet_twice"


def draw(stack: Stack, inputs: DrawInputs) -> Call:
    arguments: dict[str, Any] = {"guidance_scale": inputs.guidance}
    has_start = inputs.init_image is not None
    if has_start:
        arguments |= {"image": inputs.init_image, "strength": inputs.strength}
    if not inputs.controls:
        name = "StableDiffusionXLImg2ImgPipeline" if has_start else "StableDiffusionXLPipeline"
        return Call(getattr(diffusers, name), arguments)
    arguments |= control_arguments(inputs.controls)
    if stack.networks["controlnet"].class_name == UNION.name:
        cls = diffusers.StableDiffusionXLControlNetUnionPipeline
        if has_start:
            cls = diffusers.StableDiffusionXLControlNetUnionImg2ImgPipeline
    else:
        del arguments["control_mode"]
        cls = diffusers.StableDiffusionXLControlNetImg2ImgPipeline
        if not has_start:
            cls = diffusers.StableDiffusionXLControlNetPipeline
            arguments["image"] = arguments.pop("control_image")
    shares_a_net = len(inputs.controls) > len(stack.controlnets)
    return Call(cls, arguments, (("controlnet", TWICE),) if shares_a_net else ())


def inpaint(stack: Stack, inputs: InpaintInputs) -> Call:
    arguments = {"image": inputs.image, "mask_image": inputs.mask, "strength": inputs.strength}
    arguments["guidance_scale"] = inputs.guidance
    return Call(diffusers.StableDiffusionXLInpaintPipeline, arguments)
