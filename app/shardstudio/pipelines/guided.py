"""The jobs of the families that are guided by a second pass, and read prompts of any length.

Guidance means what it does in ComfyUI: at 1 or less there is no second pass.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardstudio.checkpoints import Stack, catalog
from shardstudio.pipelines.drawing import Drawing, steps_rounded_up
from shardstudio.pipelines.inpainting import Inpainting
from shardstudio.pipelines.pipeline import MakeMap, Pipeline
from shardstudio.planning import Workload
from shardstudio.requests.prepared import InpaintInputs

_TOKEN_GRAIN = 32  # so that prompts of about one length share a forecast


class Guided(Pipeline[Any, Any]):
    """It goes before the task's own class."""

    unused_options: tuple[str, ...] = ("sampler", "emphasis", "clip_skip")

    def notices(self, request: Any, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        if request.negative_prompt and self.complete(request, stack).guidance <= 1:
            yield "The negative prompt has no effect, since guidance is off at 1 or less."

    def advice(self, request: Any, stack: Stack) -> catalog.Entry:
        return catalog.alike(request.model or "", stack.kind, stack.options)

    def prepare(self, request: Any, stack: Stack, make_map: MakeMap) -> Any:
        # A bound, since only a worker has the tokenizer: a token is at least a byte.
        tokens = min(stack.text_tokens, max(len(text.encode()) for text in request.texts))
        inputs = super().prepare(request, stack, make_map)  # type: ignore[safe-super]
        return replace(inputs, prompt_tokens=math.ceil(tokens / _TOKEN_GRAIN) * _TOKEN_GRAIN)

    def workload(self, inputs: Any, stack: Stack) -> Workload:
        work, passes = super().workload(inputs, stack), 2 if inputs.guidance > 1 else 1
        return replace(work, passes=passes, prompt_tokens=inputs.prompt_tokens)


class GuidedDrawing(Guided, Drawing):
    takes_init_with_control = False  # diffusers has no pipeline for both

    def steps_run(self, steps: int, strength: float) -> int:
        return steps_rounded_up(steps, strength)


class GuidedInpainting(Guided, Inpainting):
    def takes_mask(self, stack: Stack) -> bool:
        return False

    def starts_from_noise(self, steps: int, strength: float) -> bool:
        return steps_rounded_up(steps, strength) == steps

    def workload(self, inputs: InpaintInputs, stack: Stack) -> Workload:
        steps = steps_rounded_up(inputs.steps, inputs.strength)
        return replace(super().workload(inputs, stack), steps=steps, encodes=2)
