"""What inpainting does in any family: cut the region out, and put the result back."""

from dataclasses import replace

from app.checkpoints import Stack
from app.imaging import inpainting
from app.pipelines.pipeline import Finisher, MakeMap, Pipeline, given_or
from app.prepared import InpaintInputs
from app.requests import InpaintRequest


class Inpainting(Pipeline[InpaintRequest, InpaintInputs]):
    request_type = InpaintRequest

    def complete(self, request: InpaintRequest, stack: Stack) -> InpaintRequest:
        strength = given_or(request.strength, self.advice(request, stack).strength)
        return replace(super().complete(request, stack), strength=strength)

    def prepare(self, request: InpaintRequest, stack: Stack, make_map: MakeMap) -> InpaintInputs:
        canvas = inpainting.canvas(request, stack.native_size, stack.size_multiple)
        image, mask = canvas.model_inputs()
        return InpaintInputs(
            **self.basics(request, canvas.size),
            negative_prompt=request.negative_prompt,
            emphasis=request.emphasis,
            image=image,
            mask=mask,
            strength=given_or(request.strength, 1.0),
            sampler=request.sampler,
        )

    def finisher(self, request: InpaintRequest, stack: Stack) -> Finisher:
        return inpainting.canvas(request, stack.native_size, stack.size_multiple).merged
