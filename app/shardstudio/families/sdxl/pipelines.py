"""SDXL inpainting, with a 9-channel UNet or an ordinary 4-channel one."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.families.sdxl.family import COMMA_REACH
from shardstudio.pipelines.inpainting import Inpainting
from shardstudio.pipelines.pipeline import MakeMap
from shardstudio.planning import Workload
from shardstudio.requests.prepared import InpaintInputs
from shardstudio.requests.tasks import InpaintRequest

_FEW_STEPS = re.compile("lightning|hyper.?sd", re.IGNORECASE)  # no header tells such a model


class SdxlInpaint(Inpainting):
    kinds = ("sdxl",)
    call = "shardstudio.families.sdxl.runtime.calls:inpaint"
    is_default = True

    def takes_mask(self, stack: Stack) -> bool:
        return stack.networks["unet"].config.get("in_channels") == 9

    def starts_from_noise(self, steps: int, strength: float) -> bool:
        return strength == 1

    def notices(self, request: InpaintRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        names = (
            PurePath(n).name for n in (request.model or "", *(o.source for o in request.loras))
        )
        is_trailing = stack.helpers["scheduler"].config.get("timestep_spacing") == "trailing"
        if request.sampler == "default" and not is_trailing and any(map(_FEW_STEPS.search, names)):
            yield "A Lightning model needs trailing timesteps. Choose the sampler euler-trailing."

    def prepare(self, request: InpaintRequest, stack: Stack, make_map: MakeMap) -> InpaintInputs:
        room = (1 - COMMA_REACH) * (stack.text_tokens - 2)
        parts = max(_most_windows(text, request.emphasis, room) for text in request.texts)
        return replace(super().prepare(request, stack, make_map), prompt_parts=parts)

    def workload(self, inputs: InpaintInputs, stack: Stack) -> Workload:
        return Workload(
            *inputs.size,
            max(1, _steps_run(inputs)),
            controls=0,
            guided=inputs.guidance > 1,
            encodes=2,
            prompt_parts=inputs.prompt_parts,
        )

    def check_job(self, inputs: InpaintInputs) -> None:
        if not _steps_run(inputs):
            raise BadInput(
                f"{inputs.steps} steps at strength {inputs.strength} leave no step to run. "
                "Raise steps or strength."
            )


def _most_windows(text: str, has_emphasis: bool, room: float) -> int:
    """A bound, since only a worker has the tokenizer: a token is at least a byte."""
    parts = text.split("BREAK") if has_emphasis else [text]
    return sum(math.ceil(len("".join(part.split()).encode()) / room) or 1 for part in parts)


def _steps_run(inputs: InpaintInputs) -> int:
    return int(inputs.steps * inputs.strength)


PIPELINES = (SdxlInpaint(),)
