"""Z-Image's jobs: drawing, with one control at most, and inpainting."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.pipelines.guided import GuidedDrawing, GuidedInpainting
from shardstudio.planning import Workload
from shardstudio.requests.tasks import DrawRequest

_CALLS = "shardstudio.families.z_image.runtime"


class ZImageDrawing(GuidedDrawing):
    kinds = ("z-image",)
    call = f"{_CALLS}:draw"
    command = "z-image"

    def notices(self, request: DrawRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        if any(c.is_on and (c.start, c.end or 1) != (0, 1) for c in request.controls):
            yield "Z-Image's ControlNet steers every step, so its start and end are left out."

    def complete(self, request: DrawRequest, stack: Stack) -> DrawRequest:
        if sum(control.is_on for control in request.controls) > 1:
            raise BadInput("Z-Image takes one control. Leave the second out.")
        controls = tuple(replace(control, start=0.0, end=1.0) for control in request.controls)
        return super().complete(replace(request, controls=controls), stack)

    def workload(self, inputs: Any, stack: Stack) -> Workload:
        """Its ControlNet runs in each pass."""
        work = super().workload(inputs, stack)
        return replace(work, controls=work.controls * work.passes)


class ZImageInpaint(GuidedInpainting):
    kinds = ("z-image",)
    call = f"{_CALLS}:inpaint"


PIPELINES = ZImageDrawing(), ZImageInpaint()
