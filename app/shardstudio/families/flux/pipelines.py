"""Inpainting with FLUX.1 Fill, or with an ordinary Flux model."""

from collections.abc import Iterator
from dataclasses import replace

from shardstudio.checkpoints import Stack, catalog
from shardstudio.families.flux.family import takes_mask
from shardstudio.pipelines.flux_models import advice_for, steps_run
from shardstudio.pipelines.inpainting import Inpainting
from shardstudio.planning import Workload
from shardstudio.requests.prepared import InpaintInputs
from shardstudio.requests.tasks import InpaintRequest


class FluxInpaint(Inpainting):
    kinds = ("flux-fill", "flux")
    worker = "shardstudio.runtime.pipelines.flux_inpaint"
    unused_options = ("negative_prompt", "sampler", "emphasis")

    def takes_mask(self, stack: Stack) -> bool:
        return takes_mask(stack.networks["transformer"].config)

    def starts_from_noise(self, steps: int, strength: float) -> bool:
        return steps_run(steps, strength) == steps

    def notices(self, request: InpaintRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        if request.negative_prompt:
            yield "Flux takes no negative prompt, so it is left out."
        if request.sampler not in ("default", "euler"):
            yield f"Flux uses its own Euler sampler, not {request.sampler}."

    def advice(self, request: InpaintRequest, stack: Stack) -> catalog.Entry:
        return advice_for(request.model, stack)

    def complete(self, request: InpaintRequest, stack: Stack) -> InpaintRequest:
        unused = {"negative_prompt": "", "sampler": "default", "emphasis": False}
        return replace(super().complete(request, stack), **unused)  # type: ignore[arg-type]

    def workload(self, inputs: InpaintInputs, stack: Stack) -> Workload:
        steps = steps_run(inputs.steps, inputs.strength)
        return replace(super().workload(inputs, stack), steps=steps, encodes=2)
