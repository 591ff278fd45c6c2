"""Z-Image's jobs: drawing, with one control at most, and inpainting."""

from dataclasses import replace
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.pipelines.guided import GuidedDrawing, GuidedInpainting
from shardstudio.planning import Workload

_CALLS = "shardstudio.families.z_image.runtime"


class ZImageDrawing(GuidedDrawing):
    kinds = ("z-image",)
    call = f"{_CALLS}:draw"
    command = "z-image"
    takes_second_control = takes_control_range = False
    # klein has the same text encoder, with FLUX.2's VAE.
    foreign_mark = r"^z-image$|zimage|^(?!.*flux[\W_]?2).*qwen[\W_]?3[\W_]4b"

    def workload(self, inputs: Any, stack: Stack) -> Workload:
        """Its ControlNet runs in each pass."""
        work = super().workload(inputs, stack)
        return replace(work, control_passes=work.passes)


class ZImageInpaint(GuidedInpainting):
    kinds = ("z-image",)
    call = f"{_CALLS}:inpaint"


PIPELINES = ZImageDrawing(), ZImageInpaint()
