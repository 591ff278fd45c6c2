"""Inpainting with FLUX.1 Fill, or with an ordinary Flux model."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.families.flux.family import takes_mask
from shardstudio.requests.prepared import InpaintInputs


def pipeline_class(stack: Stack, inputs: InpaintInputs) -> type:
    is_fill = takes_mask(stack.networks["transformer"].config)
    return diffusers.FluxFillPipeline if is_fill else diffusers.FluxInpaintPipeline


def arguments(pipe: Any, inputs: InpaintInputs) -> dict[str, Any]:
    return {"image": inputs.image, "mask_image": inputs.mask, "strength": inputs.strength}
