"""SDXL."""

from typing import Any

import torch
from diffusers.loaders import single_file_utils as stock

from app.checkpoints import Stack
from app.families.sdxl import PREFIXES
from app.prepared import Prepared
from app.worker.families import Converter, Tensors

PIPELINE = "StableDiffusionXLInpaintPipeline"
BLOCKS = ("BasicTransformerBlock",)
CONVERTERS: dict[str, Converter] = {
    "UNet2DConditionModel": lambda t, model: stock.convert_ldm_unet_checkpoint(t, model.config),
    "AutoencoderKL": lambda t, model: stock.convert_ldm_vae_checkpoint(t, model.config),
    "CLIPTextModel": lambda t, _: stock.convert_ldm_clip_checkpoint(t),
    "CLIPTextModelWithProjection": lambda t, model: stock.convert_open_clip_checkpoint(
        model, t, prefix=PREFIXES["text_encoder_2"]
    ),
}
_EMBEDDINGS = (
    "prompt_embeds",
    "negative_prompt_embeds",
    "pooled_prompt_embeds",
    "negative_pooled_prompt_embeds",
)


def adapt(stack: Stack, parts: dict[str, Any], home: torch.device | None) -> dict[str, Any]:
    # Upcasting works in place, which breaks other pictures in flight. A VAE that needs float32
    # has been loaded in it.
    parts["vae"].register_to_config(force_upcast=False)
    return parts | {"add_watermarker": False}


def texts(stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
    return {"prompt": prompt, "negative_prompt": inputs.negative_prompt or None}


def token_count(pipe: Any, text: str) -> int:
    return len(pipe.tokenizer_2(text).input_ids)


def encode(pipe: Any, stack: Stack, texts: dict[str, str | None]) -> Tensors:
    return dict(zip(_EMBEDDINGS, pipe.encode_prompt(**texts), strict=True))


def vae_latents(pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return latents / pipe.vae.config.scaling_factor
