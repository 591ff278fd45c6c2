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
        steps = max(1, _steps_run(inputs))
        return Workload(*inputs.size, steps, controls=0, guided=inputs.guidance > 1, encodes=2)

    def check_job(self, inputs: InpaintInputs) -> None:
        if not _steps_run(inputs):
            raise BadInput(
                f"{inputs.steps} steps at strength {inputs.strength} leave no step to run. "
                "Raise steps or strength."
            )


def _steps_run(inputs: InpaintInputs) -> int:
    return int(inputs.steps * inputs.strength)
