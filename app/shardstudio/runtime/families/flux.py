"""FLUX.1."""

import functools
from typing import Any

import diffusers
import torch

from shardstudio.checkpoints import Stack
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime.controlnets import skip_idle_controls
from shardstudio.runtime.families import Tensors

PIPELINE = "FluxPipeline"
BLOCKS = ("FluxTransformerBlock", "FluxSingleTransformerBlock")


def adapt(stack: Stack, parts: dict[str, Any], home: torch.device | None) -> dict[str, Any]:
    nets = [parts[name] for name in stack.controlnets]
    cast = functools.partial(_cast_latents, parts["transformer"].x_embedder.weight.dtype)
    for model in (parts["transformer"], *nets):
        model.register_forward_pre_hook(cast, with_kwargs=True)
    if not nets:
        return parts
    # Always a list, so that one control and two take the same path.
    controlnet = diffusers.FluxMultiControlNetModel(nets)
    if home is not None:
        skip_idle_controls(controlnet)
    return parts | {"controlnet": controlnet}


def _cast_latents(dtype: torch.dtype, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Whatever has been through the VAE comes in its precision, which may be wider."""
    names = kwargs.keys() & {"hidden_states", "controlnet_cond"}
    return args, kwargs | {name: kwargs[name].to(dtype) for name in names}


def texts(stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
    return {"prompt": prompt}


def token_count(pipe: Any, text: str) -> int:
    return len(pipe.tokenizer_2(text).input_ids)


def encode(pipe: Any, stack: Stack, texts: dict[str, str | None]) -> Tensors:
    embeds, pooled, _ = pipe.encode_prompt(**texts, max_sequence_length=stack.text_tokens)
    return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}


def vae_latents(pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    config = pipe.vae.config
    unpacked = pipe._unpack_latents(latents, size[1], size[0], pipe.vae_scale_factor)
    return unpacked / config.scaling_factor + (config.get("shift_factor") or 0)
