"""Which of diffusers' pipelines does each of FLUX.1's jobs, and with which arguments."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.families.flux.files import takes_mask
from shardstudio.requests.prepared import DrawInputs, EditInputs, InpaintInputs
from shardstudio.runtime.controlnets import control_arguments
from shardstudio.runtime.pipelines import Call


def draw(stack: Stack, inputs: DrawInputs) -> Call:
    arguments: dict[str, Any] = {"guidance_scale": inputs.guidance}
    if inputs.controls:
        arguments |= control_arguments(inputs.controls)
    if inputs.init_image is None:
        cls = diffusers.FluxControlNetPipeline if inputs.controls else diffusers.FluxPipeline
        return Call(cls, arguments)
    arguments |= {"image": inputs.init_image, "strength": inputs.strength}
    if inputs.controls:
        return Call(diffusers.FluxControlNetImg2ImgPipeline, arguments)
    return Call(diffusers.FluxImg2ImgPipeline, arguments)


def inpaint(stack: Stack, inputs: InpaintInputs) -> Call:
    is_fill = takes_mask(stack.networks["transformer"].config)
    cls = diffusers.FluxFillPipeline if is_fill else diffusers.FluxInpaintPipeline
    pictures = {"image": inputs.image, "mask_image": inputs.mask}
    return Call(cls, {**pictures, "strength": inputs.strength, "guidance_scale": inputs.guidance})


def edit(stack: Stack, inputs: EditInputs) -> Call:
    (reference,), (width, height) = inputs.references, inputs.size
    arguments = {"image": reference, "guidance_scale": inputs.guidance}
    # Otherwise it brings both pictures to a megapixel, whatever was asked and planned for.
    arguments |= {"max_area": width * height, "_auto_resize": False}
    return Call(diffusers.FluxKontextPipeline, arguments)
