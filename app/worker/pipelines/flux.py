"""Flux with one or two controls."""

from typing import Any

import torch
from diffusers import FluxControlNetPipeline

from app.checkpoints import Stack
from app.protocol import Draw
from app.requests import FluxRequest


def assemble(stack: Stack, parts: dict[str, Any]) -> Any:
    # Always a list, so that one control and two take the same path.
    nets = [parts.pop(name) for name in stack.controlnets]
    for net in nets:
        net.register_forward_pre_hook(_match_precision, with_kwargs=True)
    return FluxControlNetPipeline(**parts, controlnet=nets)


def _match_precision(net: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The control comes in the VAE's precision, which may be wider."""
    return args, kwargs | {
        "controlnet_cond": kwargs["controlnet_cond"].to(kwargs["hidden_states"].dtype)
    }


def texts(task: Draw) -> dict[str, Any]:
    return {"prompt": task.prompt}


def encode(pipe: Any, stack: Stack, texts: dict[str, Any]) -> dict[str, torch.Tensor]:
    embeds, pooled, _ = pipe.encode_prompt(**texts, max_sequence_length=stack.text_tokens)
    return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}


def arguments(pipe: Any, stack: Stack, task: Draw) -> dict[str, Any]:
    assert isinstance(task.request, FluxRequest)
    controls = task.request.controls
    # Every one is a full list: given a scalar start or end, diffusers drops the second image.
    return {
        "control_image": [control.image for control in controls],
        "control_mode": [control.mode for control in controls],
        "controlnet_conditioning_scale": [control.scale for control in controls],
        "control_guidance_start": [control.start for control in controls],
        "control_guidance_end": [control.end for control in controls],
    }


def unpack(pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return pipe._unpack_latents(latents, size[1], size[0], pipe.vae_scale_factor)
