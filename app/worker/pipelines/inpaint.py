"""SDXL inpainting, with a 9-channel UNet or an ordinary 4-channel one."""

from typing import Any

import diffusers
import torch

from app.checkpoints import Stack
from app.protocol import Draw
from app.requests import InpaintRequest

_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "dpm++-2m": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": False}),
    "dpm++-2m-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "ddim": ("DDIMScheduler", {"clip_sample": False, "set_alpha_to_one": False}),
    "unipc": ("UniPCMultistepScheduler", {}),
}
_EMBEDDINGS = (
    "prompt_embeds",
    "negative_prompt_embeds",
    "pooled_prompt_embeds",
    "negative_pooled_prompt_embeds",
)


def assemble(stack: Stack, parts: dict[str, Any]) -> Any:
    # Upcasting works in place, which breaks other pictures in flight. A VAE that needs float32
    # has been loaded in it.
    parts["vae"].register_to_config(force_upcast=False)
    return diffusers.StableDiffusionXLInpaintPipeline(
        **parts, **stack.options, add_watermarker=False
    )


def texts(task: Draw) -> dict[str, Any]:
    assert isinstance(task.request, InpaintRequest)
    return {"prompt": task.prompt, "negative_prompt": task.request.negative_prompt or None}


def encode(pipe: Any, stack: Stack, texts: dict[str, Any]) -> dict[str, torch.Tensor]:
    return dict(zip(_EMBEDDINGS, pipe.encode_prompt(**texts), strict=True))


def arguments(pipe: Any, stack: Stack, task: Draw) -> dict[str, Any]:
    request = task.request
    assert isinstance(request, InpaintRequest)
    if request.sampler != "default":
        class_name, options = _SAMPLERS[request.sampler]
        pipe.scheduler = getattr(diffusers, class_name).from_config(
            pipe.scheduler.config, **options
        )
    return {"image": request.image, "mask_image": request.mask, "strength": request.strength}


def unpack(pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return latents
