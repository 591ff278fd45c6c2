"""What inpainting does in any family: cut the region out, and put the result back."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardstudio.checkpoints import Stack
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.masks import inpainting
from shardstudio.pipelines.pipeline import Finisher, MakeMap, Pipeline, given_or
from shardstudio.requests.options import PictureSource
from shardstudio.requests.prepared import InpaintInputs
from shardstudio.requests.tasks import InpaintRequest

# Remove's fill reaches a model only through its first latents, so noise must not drown those. A
# model that is made for inpainting also gets the surroundings, and needs less of the fill.
_REMOVE_STRENGTH, _REMOVE_STRENGTH_WITH_MASK = 0.6, 0.8


class Inpainting(Pipeline[InpaintRequest, InpaintInputs]):
    request_type = InpaintRequest

    @abstractmethod
    def takes_mask(self, stack: Stack) -> bool:
        """Whether the denoiser itself gets the mask, and the picture with that area blanked."""

    @abstractmethod
    def starts_from_noise(self, steps: int, strength: float) -> bool:
        """Whether nothing of the picture is in its first latents."""

    def notices(self, request: InpaintRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        request = self.complete(request, stack)
        steps, strength = given_or(request.steps, 1), given_or(request.strength, 1.0)
        if request.remove and self.starts_from_noise(steps, strength):
            yield (
                "With this strength and these steps the model starts from noise alone, so the fill "
                "of Remove does not guide it. Lower the strength, or add steps."
            )

    def complete(self, request: InpaintRequest, stack: Stack) -> InpaintRequest:
        usual = self.advice(request, stack).strength
        if request.remove:
            usual = _REMOVE_STRENGTH_WITH_MASK if self.takes_mask(stack) else _REMOVE_STRENGTH
        return replace(super().complete(request, stack), strength=given_or(request.strength, usual))

    def prepare(self, request: InpaintRequest, stack: Stack, make_map: MakeMap) -> InpaintInputs:
        canvas = inpainting.canvas(request, stack.native_size, stack.size_multiple)
        image, mask = canvas.model_inputs()
        return InpaintInputs(
            **self.basics(request, canvas.size),
            image=image,
            mask=mask,
            strength=given_or(request.strength, 1.0),
            notices=canvas.notices,
        )

    def canvas_pixels(
        self, request: InpaintRequest, size_of: Callable[[PictureSource], Size]
    ) -> int:
        (width, height), (left, top, right, bottom) = size_of(request.image), request.outpaint
        of_mask = 0 if request.mask is None else math.prod(size_of(request.mask))
        return max(of_mask, (width + left + right) * (height + top + bottom))

    def finisher(self, request: InpaintRequest, stack: Stack) -> Finisher:
        return inpainting.canvas(request, stack.native_size, stack.size_multiple).merged
