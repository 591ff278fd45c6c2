"""FLUX.1 from text or from a picture, with up to two controls."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import FluxInputs


def pipeline_class(stack: Stack, inputs: FluxInputs) -> type:
    if inputs.init_image is None:
        return diffusers.FluxControlNetPipeline if inputs.controls else diffusers.FluxPipeline
    if inputs.controls:
        return diffusers.FluxControlNetImg2ImgPipeline
    return diffusers.FluxImg2ImgPipeline


def arguments(pipe: Any, inputs: FluxInputs) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if inputs.init_image is not None:
        own |= {"image": inputs.init_image, "strength": inputs.strength}
    if controls := inputs.controls:
        # Every one is a full list: given a scalar start or end, diffusers drops the second image.
        own |= {
            "control_image": [control.image for control in controls],
            "control_mode": [control.mode for control in controls],
            "controlnet_conditioning_scale": [control.scale for control in controls],
            "control_guidance_start": [control.start for control in controls],
            "control_guidance_end": [control.end for control in controls],
        }
    return own
