"""As ``cases``, for the families that read Qwen's language models."""

import functools
from dataclasses import dataclass

import diffusers
import pytest
import torch
from PIL import Image

from tests import jobs, tiny, tiny_qwen
from tests.pipelines.cases import Case, edit
from tests.tiny_qwen import SIZE

PICTURE, MASK = tiny.picture(SIZE, SIZE), tiny.mask(SIZE, SIZE)
MAP, OTHER_MAP = (tiny.picture(SIZE, SIZE, seed) for seed in (1, 4))
NEGATIVE = "a dog on the roof in the rain"  # longer than the prompt
LONG = " ".join([NEGATIVE] * 9)  # 72 tokens: Krea 2 fuses them in parts, and Z-Image pads
WIDE = tiny.picture(192, 96, seed=2)  # both have sizes that 2.1 leaves alone
CUT_OUT = Image.merge("RGBA", (*tiny.picture(128, 128, seed=3).split(), tiny.mask(128, 128)))
MEGAPIXEL = tiny.picture(1024, 1024, seed=5)


@dataclass(frozen=True)
class QwenCase(Case):
    def stock(self, pipe=None, **overrides):
        width, height = self.request.size
        usual = {
            "prompt": "a cat",
            "width": width,
            "height": height,
            "num_inference_steps": self.request.steps,
            "generator": torch.Generator().manual_seed(0),
        }
        drawn = (pipe or self.make_pipe())(**usual | self.arguments | overrides).images[0]
        if self.request.kind == "inpaint":
            drawn = Image.composite(drawn, PICTURE, MASK)
        return jobs.pixels(drawn)


def draw(model, *controls, **options):
    return jobs.flux(**{"model": model, "controls": controls, "size": (SIZE, SIZE)} | options)


def _inpaint(model, **options):
    own = {"image": PICTURE, "mask": MASK, "size": (SIZE, SIZE), "whole": True, "strength": 0.6}
    return jobs.inpaint(model=model, **own | options)


def _case(family, request, *made_with, **arguments):
    make = functools.partial(getattr(tiny_qwen, family.replace("-", "_")), *made_with)
    return QwenCase(request, make, arguments, f"{family}-lora-1.safetensors")


_GUIDED = {"negative_prompt": NEGATIVE}
_TRUE_CFG = {"true_cfg_scale": 3.5, **_GUIDED}
_FROM_ZERO = {"guidance_scale": 2.5, **_GUIDED}  # 3.5 in ComfyUI's terms
_START = {"init_image": PICTURE, "strength": 0.6, "steps": 4}
_INPAINTED = {"image": PICTURE, "mask_image": MASK, "strength": 0.6}
_FIRST = jobs.control(controlnet="qwen-net", image=MAP, end=0.7)
_SECOND = jobs.control(controlnet="qwen-net", image=OTHER_MAP, scale=0.5, start=0.3, end=0.7)
CASES = {
    "krea": _case("krea", draw("krea", guidance=1, size=(80, 48)), guidance_scale=0),
    "krea-raw": _case(
        "krea",
        draw("krea-raw", negative_prompt=LONG),
        False,
        guidance_scale=2.5,
        negative_prompt=LONG,
    ),
    "qwen21-turbo": _case("qwen21", draw("qwen21-turbo", guidance=1, steps=3, size=(96, 64)), True),
    "qwen21-edit": _case(
        "qwen21",
        edit("qwen21", CUT_OUT, WIDE, size=(SIZE, SIZE), steps=3, **_GUIDED),
        image=[CUT_OUT, WIDE],
        output_resolution=128,
        **_TRUE_CFG,
    ),
    "qwen": _case("qwen", draw("qwen", size=(80, 48)), true_cfg_scale=3.5, negative_prompt=" "),
    "qwen-img2img": _case(
        "qwen",
        draw("qwen", guidance=1, **_START),
        diffusers.QwenImageImg2ImgPipeline,
        image=PICTURE,
        strength=0.6,
        true_cfg_scale=1,
    ),
    "qwen-inpaint": _case(
        "qwen",
        _inpaint("qwen", **_GUIDED),
        diffusers.QwenImageInpaintPipeline,
        **_INPAINTED | _TRUE_CFG,
    ),
    "qwen-union": _case(
        "qwen",
        draw("qwen", _FIRST, _SECOND, steps=3, **_GUIDED),
        diffusers.QwenImageControlNetPipeline,
        control_image=[MAP, OTHER_MAP],
        controlnet_conditioning_scale=[0.8, 0.5],
        control_guidance_start=[0.0, 0.3],
        control_guidance_end=[0.7, 0.7],
        **_TRUE_CFG,
    ),
    "qwen-edit": _case(
        "qwen",
        edit("qwen-edit", MEGAPIXEL, size=(SIZE, SIZE), guidance=1),
        diffusers.QwenImageEditPlusPipeline,
        image=[MEGAPIXEL],
        true_cfg_scale=1,
    ),
    "z-image": _case("z-image", draw("z-image", guidance=1, size=(80, 48)), guidance_scale=0),
    "z-image-img2img": _case(
        "z-image",
        draw("z-image-slow", **_START | _GUIDED),
        diffusers.ZImageImg2ImgPipeline,
        6.0,
        image=PICTURE,
        strength=0.6,
        **_FROM_ZERO,
    ),
    "z-image-inpaint": _case(
        "z-image",
        _inpaint("z-image", guidance=1),
        diffusers.ZImageInpaintPipeline,
        guidance_scale=0,
        **_INPAINTED,
    ),
    **{
        f"z-image-union-{release}": _case(
            "z-image",
            draw("z-image", jobs.control(controlnet=net, image=MAP), negative_prompt=LONG),
            diffusers.ZImageControlNetPipeline,
            3.0,
            release,
            control_image=MAP,
            controlnet_conditioning_scale=0.8,
            guidance_scale=2.5,
            negative_prompt=LONG,
        )
        for release, net in ((1, "z-net-1"), (2, "z-net"))
    },
}


def marked(name, *others):
    """As a test's parameters. Qwen-Image-Edit's reference has a megapixel at any size."""
    return pytest.param(name, *others, marks=[pytest.mark.slow] if name == "qwen-edit" else [])
