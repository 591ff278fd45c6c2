"""Qwen-Image's jobs: drawing, inpainting, and editing with Qwen-Image-Edit."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from PIL import Image

from shardstudio.checkpoints import Stack, catalog
from shardstudio.errors import BadInput
from shardstudio.pipelines.editing import SeenEditing
from shardstudio.pipelines.guided import Guided, GuidedDrawing, GuidedInpainting
from shardstudio.pipelines.pipeline import MakeMap
from shardstudio.planning import Workload
from shardstudio.requests.tasks import DrawRequest, Request

_CALLS = "shardstudio.families.qwen.runtime"
# What the Lightning models were distilled with: a shift of 3 at every size.
_LIGHTNING = {"base_shift": math.log(3), "max_shift": math.log(3), "shift_terminal": None}
_LIGHTNING_STEPS = 8
_REFERENCE_SIDE = 1024  # diffusers' pipeline brings each to this, whatever the result's size
_SEEN_TOKENS = 224  # of a picture as the text encoder sees it, at most, with the words before it


class _Qwen(Guided):
    """No header tells a Lightning model or LoRA, so its name does."""

    foreign_mark = r"^qwen[_-]image$|qwen[\W_]?2\.5[\W_]?vl"

    def notices(self, request: Any, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        if name := _lightning(request):
            yield f"{name} is taken as Lightning, by its name, so the schedule has a shift of 3."
            if (request.guidance or 1) > 1:
                steps = self.advice(request, stack).steps
                yield f"Lightning is made for guidance 1 and {steps} steps, so set those."

    def advice(self, request: Any, stack: Stack) -> catalog.Entry:
        entry = super().advice(request, stack)
        if not (name := _lightning(request)):
            return entry
        steps = re.search(r"(?<!\d)([1-9]\d?)[\W_]?step", name, re.IGNORECASE)
        return replace(entry, steps=int(steps[1]) if steps else _LIGHTNING_STEPS, guidance=1.0)

    def prepare(self, request: Any, stack: Stack, make_map: MakeMap) -> Any:
        inputs = super().prepare(request, stack, make_map)
        return replace(inputs, schedule=_LIGHTNING) if _lightning(request) else inputs


class QwenDrawing(_Qwen, GuidedDrawing):
    kinds = ("qwen",)
    call = f"{_CALLS}:draw"
    command = "qwen"

    def advice(self, request: DrawRequest, stack: Stack) -> catalog.Entry:
        entry = super().advice(request, stack)
        if _lightning(request) or not request.controlnets:
            return entry
        net = catalog.recommended(request.controlnets[0], "controlnet", stack.family.name)
        return replace(entry, steps=net.steps or entry.steps)


class QwenInpaint(_Qwen, GuidedInpainting):
    kinds = ("qwen",)
    call = f"{_CALLS}:inpaint"


class QwenEdit(_Qwen, SeenEditing):
    kinds = ("qwen-edit",)
    call = f"{_CALLS}:edit"
    unused_options = ()

    def references(
        self, pictures: list[Image.Image], side: int, multiple: int
    ) -> list[Image.Image]:
        if not pictures:
            raise BadInput(
                "The picture is missing. Add the picture to edit, or draw with qwen-image."
            )
        return super().references(pictures, _REFERENCE_SIDE, multiple)

    def workload(self, inputs: Any, stack: Stack) -> Workload:
        work = super().workload(inputs, stack)
        return replace(work, prompt_tokens=work.prompt_tokens + _SEEN_TOKENS * len(work.references))


def _lightning(request: Request) -> str | None:
    sources = request.model or "", *(lora.source for lora in request.loras if lora.weight)
    names = (PurePath(source).name for source in sources)
    return next((name for name in names if "lightning" in name.lower()), None)


PIPELINES = QwenDrawing(), QwenInpaint(), QwenEdit()
