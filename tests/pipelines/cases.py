"""Each job as a request, beside the call of stock diffusers that should give the same picture."""

from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers
from PIL import Image

from shardstudio.requests.tasks import EditRequest, Request
from tests import jobs, tiny
from tests.routing.helpers import run

FIRST, SECOND, THIRD = (tiny.picture(64, 64, seed) for seed in (0, 2, 3))


@dataclass(frozen=True)
class Case:
    request: Request
    make_pipe: Callable
    arguments: dict = field(default_factory=dict)
    lora: str = "flux-lora-1.safetensors"

    def stock(self, pipe=None, **overrides):
        options = {"output_type": "pil", "num_inference_steps": self.request.steps}
        drawn = run(pipe or self.make_pipe(), **options | self.arguments | overrides)[0]
        if self.request.kind == "inpaint":
            drawn = Image.composite(drawn, tiny.picture(), tiny.mask())
        return jobs.pixels(drawn)


def _flux(cls, nets=()):
    def make():
        controlnet = {"controlnet": [tiny.controlnet(net, seed=10) for net in nets]} if nets else {}
        return tiny.quiet(cls(**tiny.flux_parts(), **controlnet))

    return make


def edit(model, *images, **options):
    return EditRequest(**jobs.SHARED | {"model": model, "images": images} | options)


def _klein(request, distilled=True, side=32, **arguments):
    arguments |= {"width": side, "height": side}
    return Case(request, lambda: tiny.klein(distilled), arguments, "klein-lora-1.safetensors")


_START = {"init_image": tiny.picture(), "strength": 0.6, "steps": 4}
CASES = {
    "text": Case(jobs.flux(controls=()), _flux(diffusers.FluxPipeline)),
    "img2img": Case(
        jobs.flux(controls=(), **_START), _flux(diffusers.FluxImg2ImgPipeline), {"strength": 0.6}
    ),
    "img2img-control": Case(
        jobs.flux(controls=(jobs.control(controlnet="union", mode=1, end=0.7),), **_START),
        _flux(diffusers.FluxControlNetImg2ImgPipeline, ["union"]),
        {"strength": 0.6, "control_guidance_end": 0.7},
    ),
    "flux-inpaint": Case(
        jobs.inpaint(model="flux", strength=0.6),
        _flux(diffusers.FluxInpaintPipeline),
        {"strength": 0.6},
    ),
    "fill": Case(jobs.inpaint(model="fill", strength=1), tiny.fill, {"strength": 1.0}),
    "kontext": Case(edit("kontext", tiny.picture()), tiny.kontext),
    "klein-text": _klein(jobs.flux(model="klein", controls=()), image=None),
    "klein-edit": _klein(edit("klein", FIRST, SECOND, THIRD), image=[FIRST, SECOND, THIRD]),
    "klein-guided": _klein(edit("klein-base", FIRST), distilled=False),
}
