"""Qwen-Image-2.1's jobs: drawing from text, and editing. Both keep transparency."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.pipelines.drawing import FromText
from shardstudio.pipelines.editing import SeenEditing
from shardstudio.pipelines.guided import Guided


class _Qwen21(Guided):
    kinds = ("qwen-2.1",)
    call = "shardstudio.families.qwen21.runtime:call"
    foreign_mark = r"qwen[\W_]?image[\W_]?2[\W_]?1|qwen[\W_]?3[\W_]?vl[\W_]8b"

    def notices(self, request: Any, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        sigmas = stack.options.get("sample_sigmas")
        if sigmas and request.steps not in (None, len(sigmas)):
            yield f"This model has a schedule of its own, so it runs {len(sigmas)} steps."

    def complete(self, request: Any, stack: Stack) -> Any:
        if sigmas := stack.options.get("sample_sigmas"):
            request = replace(request, steps=len(sigmas))
        return super().complete(request, stack)


class Qwen21Text(_Qwen21, FromText):
    command = "qwen"
    unused_options = (*FromText.PICTURE_OPTIONS, *Guided.unused_options)
    init_remedy = "Use the Edit tab or `generate edit`, or choose another model."


class Qwen21Edit(_Qwen21, SeenEditing):
    unused_options = ()
    keeps_alpha = True


PIPELINES = Qwen21Text(), Qwen21Edit()
