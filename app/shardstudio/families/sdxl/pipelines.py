"""SDXL's jobs: drawing with a plain UNet, and inpainting with that or a 9-channel one."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from shardstudio.checkpoints import Stack, catalog
from shardstudio.errors import BadInput
from shardstudio.families.sdxl.family import COMMA_REACH
from shardstudio.pipelines.drawing import Drawing
from shardstudio.pipelines.inpainting import Inpainting
from shardstudio.pipelines.pipeline import MakeMap, Pipeline
from shardstudio.planning import Workload
from shardstudio.requests.prepared import DrawInputs, InpaintInputs
from shardstudio.requests.tasks import DrawRequest, InpaintRequest

_CALLS = "shardstudio.families.sdxl.runtime.calls"
_FEW_STEPS = re.compile("lightning|hyper.?sd", re.IGNORECASE)  # no header tells such a model
_MOST_LCM_STEPS = 50  # those that an LCM is distilled from


class _Sdxl(Pipeline[Any, Any]):
    """What both jobs do with the prompt, the sampler and the steps."""

    def steps_run(self, steps: int, strength: float) -> int:
        return int(steps * strength)

    def notices(self, request: DrawRequest | InpaintRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        sources = request.model or "", *(lora.source for lora in request.loras)
        is_lightning = any(_FEW_STEPS.search(PurePath(source).name) for source in sources)
        is_trailing = stack.helpers["scheduler"].config.get("timestep_spacing") == "trailing"
        if request.sampler == "default" and is_lightning and not is_trailing:
            yield "A Lightning model needs trailing timesteps. Choose the sampler euler-trailing."

    def prepare(self, request: Any, stack: Stack, make_map: MakeMap) -> Any:
        _check_sampling(request, stack)
        room = (1 - COMMA_REACH) * (stack.text_tokens - 2)
        parts = max(_most_windows(text, request.emphasis, room) for text in request.texts)
        return replace(super().prepare(request, stack, make_map), prompt_parts=parts)  # type: ignore[safe-super]

    def workload(self, inputs: DrawInputs | InpaintInputs, stack: Stack) -> Workload:
        return replace(
            super().workload(inputs, stack),
            steps=max(1, self.steps_run(inputs.steps, inputs.strength)),
            guided=inputs.guidance > 1,
            prompt_parts=inputs.prompt_parts,
        )

    def check_job(self, inputs: DrawInputs | InpaintInputs) -> None:
        if not self.steps_run(inputs.steps, inputs.strength):
            raise BadInput(
                f"{inputs.steps} steps at strength {inputs.strength} leave no step to run. "
                "Raise steps or strength."
            )


class SdxlDrawing(_Sdxl, Drawing):
    kinds = ("sdxl",)
    call = f"{_CALLS}:draw"
    command = "sdxl"


class SdxlInpaint(_Sdxl, Inpainting):
    kinds = ("sdxl-inpaint", "sdxl")
    call = f"{_CALLS}:inpaint"
    is_default = True

    def takes_mask(self, stack: Stack) -> bool:
        return stack.kind == "sdxl-inpaint"

    def starts_from_noise(self, steps: int, strength: float) -> bool:
        return strength == 1

    def advice(self, request: InpaintRequest, stack: Stack) -> catalog.Entry:
        """A plain model's own entry is for drawing."""
        return catalog.recommended(request.model or "", "sdxl-inpaint")

    def workload(self, inputs: Any, stack: Stack) -> Workload:
        return replace(super().workload(inputs, stack), encodes=2)


def _check_sampling(request: DrawRequest | InpaintRequest, stack: Stack) -> None:
    own = stack.helpers["scheduler"].class_name if request.sampler == "default" else ""
    is_lcm = request.sampler == "lcm" or own == "LCMScheduler"
    if is_lcm and (request.steps or 0) > _MOST_LCM_STEPS:
        raise BadInput(
            f"Steps is {request.steps}, and the sampler lcm takes at most {_MOST_LCM_STEPS}. It "
            "usually needs 4 to 8."
        )
    most = 1 + min(stack.configs[name].get("num_hidden_layers", 12) for name in stack.text_encoders)
    if request.clip_skip > most:
        raise BadInput(
            f"Clip skip is {request.clip_skip}, and this model's text encoders allow {most} at "
            "most. Lower it."
        )


def _most_windows(text: str, has_emphasis: bool, room: float) -> int:
    """A bound, since only a worker has the tokenizer: a token is at least a byte."""
    parts = text.split("BREAK") if has_emphasis else [text]
    return sum(math.ceil(len("".join(part.split()).encode()) / room) or 1 for part in parts)


PIPELINES = SdxlDrawing(), SdxlInpaint()
