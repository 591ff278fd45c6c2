"""FLUX.1's jobs: drawing, inpainting with Fill or a plain model, and editing with Kontext."""

from collections.abc import Iterator
from dataclasses import replace

from PIL import Image

from shardstudio.checkpoints import Stack, catalog
from shardstudio.errors import BadInput
from shardstudio.families.flux.files import takes_mask
from shardstudio.imaging.control.maps import fitted_region, side_by_side, size_like
from shardstudio.pipelines.drawing import Drawing, steps_rounded_up
from shardstudio.pipelines.editing import Editing
from shardstudio.pipelines.inpainting import Inpainting
from shardstudio.pipelines.pipeline import SAMPLING_OPTIONS
from shardstudio.planning import Workload
from shardstudio.requests.prepared import InpaintInputs
from shardstudio.requests.tasks import DrawRequest, EditRequest, Example, InpaintRequest, Values

_CALLS = "shardstudio.families.flux.runtime.calls"


class FluxDrawing(Drawing):
    kinds = ("flux",)
    call = f"{_CALLS}:draw"
    is_default = True
    unused_options = tuple(SAMPLING_OPTIONS)

    def title(self, stack: Stack) -> str:
        return "Flux ControlNet"

    def typical(self, values: Values, example: Example) -> Values:
        """One control, unless the values say otherwise."""
        says = any(values.get(name) is not None for name in ("controls", "init_image", "strength"))
        return values if says else {**values, "controls": [{}]}

    def steps_run(self, steps: int, strength: float) -> int:
        return steps_rounded_up(steps, strength)

    def advice(self, request: DrawRequest, stack: Stack) -> catalog.Entry:
        entry = _advice(request.model, stack)
        if entry.demo or not (entry.guidance and request.controlnets):
            return entry
        net = catalog.recommended(request.controlnets[0], "controlnet", stack.family.name)
        return replace(entry, steps=net.steps or entry.steps)


class FluxInpaint(Inpainting):
    kinds = ("flux-fill", "flux")
    call = f"{_CALLS}:inpaint"
    unused_options = tuple(SAMPLING_OPTIONS)

    def takes_mask(self, stack: Stack) -> bool:
        return takes_mask(stack.networks["transformer"].config)

    def starts_from_noise(self, steps: int, strength: float) -> bool:
        return steps_rounded_up(steps, strength) == steps

    def advice(self, request: InpaintRequest, stack: Stack) -> catalog.Entry:
        return _advice(request.model, stack)

    def workload(self, inputs: InpaintInputs, stack: Stack) -> Workload:
        steps = steps_rounded_up(inputs.steps, inputs.strength)
        return replace(super().workload(inputs, stack), steps=steps, encodes=2)


class Kontext(Editing):
    kinds = ("flux-kontext",)
    call = f"{_CALLS}:edit"

    def notices(self, request: EditRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        if len(request.images) > 1:
            yield (
                f"Kontext takes one picture, so it is shown the {len(request.images)} side by "
                "side. The instruction can call them left and right."
            )

    def references(
        self, pictures: list[Image.Image], side: int, multiple: int
    ) -> list[Image.Image]:
        if not pictures:
            raise BadInput(
                "The picture is missing. Add the picture to edit, or choose klein, which also "
                "draws from text alone."
            )
        joined = pictures[0] if len(pictures) == 1 else side_by_side(pictures, side)
        return [fitted_region(joined, size_like(joined.size, side, multiple), "crop")]


def _advice(model: str | None, stack: Stack) -> catalog.Entry:
    """A model without a guidance embedding is distilled like schnell, whatever its name."""
    entry = catalog.recommended(model or "", stack.kind)
    if entry.demo or stack.networks["transformer"].config.get("guidance_embeds"):
        return entry
    return catalog.CATALOG["flux-schnell"]


PIPELINES = FluxDrawing(), FluxInpaint(), Kontext()
