"""What inpainting does in any family: cut the region out, and put the result back."""

import math
from collections.abc import Callable
from dataclasses import replace

from app.checkpoints import Stack
from app.imaging import inpainting
from app.imaging.control import Size
from app.options import PictureSource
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

    def canvas_pixels(
        self, request: InpaintRequest, size_of: Callable[[PictureSource], Size]
    ) -> int:
        (width, height), (left, top, right, bottom) = size_of(request.image), request.outpaint
        of_mask = 0 if request.mask is None else math.prod(size_of(request.mask))
        return max(of_mask, (width + left + right) * (height + top + bottom))

    def finisher(self, request: InpaintRequest, stack: Stack) -> Finisher:
        return inpainting.canvas(request, stack.native_size, stack.size_multiple).merged
