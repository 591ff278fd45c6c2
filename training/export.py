"""Writes the models in the folder layout of the real checkpoints."""

import json
import shutil
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKL,
    FluxPipeline,
    FluxTransformer2DModel,
    StableDiffusionXLInpaintPipeline,
)
from torch import nn

from training import models
from training.vocabulary import clip_tokenizer, t5_tokenizer


def write_demo(
    folder: Path, vae: AutoencoderKL, text: nn.ModuleDict, flux: nn.ModuleDict, unet: nn.Module
) -> None:
    FluxPipeline(
        scheduler=models.flux_scheduler(),
        vae=vae,
        text_encoder=text["clip"],
        tokenizer=clip_tokenizer(),
        text_encoder_2=text["t5"],
        tokenizer_2=t5_tokenizer(),
        transformer=flux["transformer"],
    ).save_pretrained(folder / "flux")
    flux["controlnet"].save_pretrained(folder / "controlnet")  # type: ignore[operator]
    StableDiffusionXLInpaintPipeline(
        scheduler=models.inpaint_scheduler(),
        vae=_sdxl_layout(vae),
        text_encoder=text["clip"],
        tokenizer=clip_tokenizer(),
        text_encoder_2=text["clip_2"],
        tokenizer_2=clip_tokenizer(),
        unet=unet,
        add_watermarker=False,
    ).save_pretrained(folder / "inpaint")


def write_editor(folder: Path, transformer: FluxTransformer2DModel) -> None:
    """A copy of the demo Flux with another transformer, as Kontext is of the real one."""
    shutil.copytree(folder / "flux", folder / "edit", dirs_exist_ok=True)
    transformer.save_pretrained(folder / "edit" / "transformer")
    index = folder / "edit" / "model_index.json"
    contents = json.loads(index.read_text()) | {"_class_name": "FluxKontextPipeline"}
    index.write_text(json.dumps(contents, indent=2) + "\n")


def _sdxl_layout(vae: AutoencoderKL) -> AutoencoderKL:
    """SDXL's VAE has two more 1 x 1 convolutions than Flux's; here they change nothing."""
    twin = models.vae(
        scaling_factor=vae.config.scaling_factor, use_quant_conv=True, use_post_quant_conv=True
    )
    twin.load_state_dict(vae.state_dict(), strict=False)
    with torch.no_grad():
        for conv in (twin.quant_conv, twin.post_quant_conv):
            nn.init.dirac_(conv.weight)
            nn.init.zeros_(conv.bias)
    return twin
