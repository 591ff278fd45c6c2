"""SDXL inpainting, with a 9-channel UNet or an ordinary 4-channel one."""

from app.checkpoints import Stack
from app.errors import BadInput
from app.pipelines.inpainting import Inpainting
from app.planning import Workload
from app.prepared import InpaintInputs


class SdxlInpaint(Inpainting):
    kinds = ("sdxl",)
    worker = "app.worker.pipelines.sdxl_inpaint"

    def workload(self, inputs: InpaintInputs, stack: Stack) -> Workload:
        if not (steps := int(inputs.steps * inputs.strength)):
            raise BadInput(
                f"{inputs.steps} steps at strength {inputs.strength} leave no step to run. "
                "Raise steps or strength."
            )
        return Workload(*inputs.size, steps, controls=0, guided=inputs.guidance > 1, encodes=2)
