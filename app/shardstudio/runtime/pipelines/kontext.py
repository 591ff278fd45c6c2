"""Editing with FLUX.1 Kontext."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import EditInputs


def pipeline_class(stack: Stack, inputs: EditInputs) -> type:
    return diffusers.FluxKontextPipeline


def arguments(pipe: Any, inputs: EditInputs) -> dict[str, Any]:
    (reference,), (width, height) = inputs.references, inputs.size
    # Otherwise it brings both pictures to a megapixel, whatever was asked and planned for.
    return {"image": reference, "max_area": width * height, "_auto_resize": False}
