"""Each job as a request, beside the call of stock diffusers that should give the same picture."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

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


def _sdxl(cls, nets=()):
    """``nets`` has the mode of each control, or the seed of its plain net."""

    def make():
        is_union = "Union" in cls.__name__
        built = [tiny.sdxl_union() if is_union else tiny.sdxl_controlnet(seed) for seed in nets]
        controlnet = {"controlnet": built if len(built) > 1 else built[0]} if nets else {}
        return tiny.quiet(cls(**tiny.sdxl_parts(4), **controlnet))

    return make


def sdxl(*controls, **options):
    return jobs.flux(**{"model": "sdxl", "controls": controls} | options)


def _sdxl_case(request, cls, nets=(), **arguments):
    return Case(request, _sdxl(cls, nets), arguments, "sdxl-lora-1.safetensors")


_MAP, _OTHER_MAP = tiny.picture(seed=1), tiny.picture(seed=4)
_PLAIN, _UNION = (
    jobs.control(controlnet="sdxl-plain"),
    jobs.control(controlnet="sdxl-modes", mode=1),
)
_SECOND = {"image": _OTHER_MAP, "scale": 0.5, "start": 0.2}
_TWO = {"controlnet_conditioning_scale": [0.8, 0.5], "control_guidance_start": [0.0, 0.2]}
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
    "sdxl-text": _sdxl_case(
        sdxl(negative_prompt="dog", clip_skip=3),
        diffusers.StableDiffusionXLPipeline,
        negative_prompt="dog",
        clip_skip=1,
    ),
    "sdxl-img2img": _sdxl_case(
        sdxl(**_START), diffusers.StableDiffusionXLImg2ImgPipeline, strength=0.6
    ),
    "sdxl-two-nets": _sdxl_case(
        sdxl(_PLAIN, jobs.control(controlnet="sdxl-other", **_SECOND), steps=5),
        diffusers.StableDiffusionXLControlNetPipeline,
        (8, 9),
        image=[_MAP, _OTHER_MAP],
        **_TWO,
    ),
    "sdxl-img2img-net": _sdxl_case(
        sdxl(replace(_PLAIN, end=0.7), **_START),
        diffusers.StableDiffusionXLControlNetImg2ImgPipeline,
        (8,),
        strength=0.6,
        control_guidance_end=0.7,
    ),
    "sdxl-union-twice": _sdxl_case(
        sdxl(_UNION, jobs.control(controlnet="sdxl-modes", mode=3, **_SECOND), steps=5),
        diffusers.StableDiffusionXLControlNetUnionPipeline,
        (1, 3),
        control_image=[_MAP, _OTHER_MAP],
        control_mode=[1, 3],
        **_TWO,
    ),
    "sdxl-img2img-union": _sdxl_case(
        sdxl(_UNION, **_START),
        diffusers.StableDiffusionXLControlNetUnionImg2ImgPipeline,
        (1,),
        strength=0.6,
    ),
}
