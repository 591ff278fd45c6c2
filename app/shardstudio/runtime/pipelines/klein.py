"""FLUX.2 klein, with reference pictures or without."""

from typing import Any

import diffusers

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import EditInputs


def pipeline_class(stack: Stack, inputs: EditInputs) -> type:
    return diffusers.Flux2KleinPipeline


def arguments(pipe: Any, inputs: EditInputs) -> dict[str, Any]:
    return {"image": list(inputs.references) or None}
