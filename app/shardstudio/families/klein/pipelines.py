"""FLUX.2 klein, which edits pictures, and draws from text alone."""

from collections.abc import Iterator
from dataclasses import replace

from PIL import Image

from shardstudio.checkpoints import Stack, catalog
from shardstudio.imaging.control.maps import Size, fitted_region, size_like
from shardstudio.pipelines.drawing import FromText
from shardstudio.pipelines.editing import Editing
from shardstudio.pipelines.pipeline import SAMPLING_OPTIONS
from shardstudio.planning import Workload
from shardstudio.requests.prepared import EditInputs
from shardstudio.requests.tasks import DrawRequest, EditRequest, Request

# diffusers' pipeline refuses a reference outside these, and shrinks one with more pixels.
_LEAST_SIDE, _MOST_STRETCH, _MOST_PIXELS = 64, 8, 1024 * 1024
_BASE_STEPS, _BASE_GUIDANCE = 50, 4.0  # diffusers' defaults, which are for the undistilled models


class KleinEdit(Editing):
    kinds = ("flux2",)
    call = "shardstudio.families.klein.runtime:call"
    is_default = True

    def notices(self, request: EditRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        yield from _guidance_notices(request, stack)

    def advice(self, request: EditRequest, stack: Stack) -> catalog.Entry:
        return _for_distillation(super().advice(request, stack), stack)

    def automatic_size(self, shape: Size, side: int, multiple: int) -> Size:
        return _accepted_size(shape, side, multiple, least_side=multiple)

    def references(
        self, pictures: list[Image.Image], side: int, multiple: int
    ) -> list[Image.Image]:
        return [fitted_region(p, _accepted_size(p.size, side, multiple), "crop") for p in pictures]

    def workload(self, inputs: EditInputs, stack: Stack) -> Workload:
        return replace(super().workload(inputs, stack), passes=_passes(inputs, stack))


class KleinText(FromText):
    kinds = ("flux2",)
    call = KleinEdit.call
    unused_options = (*FromText.PICTURE_OPTIONS, *SAMPLING_OPTIONS)
    init_remedy = "Use the Edit tab, or `generate edit`."

    def notices(self, request: DrawRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        yield from _guidance_notices(request, stack)

    def advice(self, request: DrawRequest, stack: Stack) -> catalog.Entry:
        return _for_distillation(super().advice(request, stack), stack)

    def workload(self, inputs: EditInputs, stack: Stack) -> Workload:
        return replace(super().workload(inputs, stack), passes=_passes(inputs, stack))


def _for_distillation(entry: catalog.Entry, stack: Stack) -> catalog.Entry:
    if stack.options.get("is_distilled"):
        return entry
    return replace(entry, steps=_BASE_STEPS, guidance=_BASE_GUIDANCE)


def _guidance_notices(request: Request, stack: Stack) -> Iterator[str]:
    if not stack.options.get("is_distilled") or (request.guidance or 0) <= 1:
        return
    if stack.networks[stack.denoiser].single_file:
        yield (
            "This klein file is taken as distilled, so guidance has no effect on it. If it is "
            "undistilled, say so with --variant base, or below Model in the page."
        )
    else:
        yield "This klein model is distilled, so guidance has no effect on it."


def _passes(inputs: EditInputs, stack: Stack) -> int:
    return 2 if inputs.guidance > 1 and not stack.options.get("is_distilled") else 1


def _accepted_size(shape: Size, side: int, multiple: int, least_side: int = _LEAST_SIDE) -> Size:
    size = size_like(shape, side, multiple)
    short, long = (max(least_side, length) for length in sorted(size))
    long = min(long, _MOST_STRETCH * short, _MOST_PIXELS // short // multiple * multiple)
    return (short, long) if size[0] < size[1] else (long, short)


PIPELINES = KleinText(), KleinEdit()
