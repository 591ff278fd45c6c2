"""Trains the VAE, and encodes pictures with it for the later stages."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np
import torch
from diffusers import AutoencoderKL
from torch import Tensor
from torch.nn import functional

from training import models, scenes
from training.fitting import fit, load_weights
from training.scenes import Picture

STEPS = 4000
# Crops cost a quarter as much; whole pictures at the end settle the normalisation statistics.
_CROP_STEPS = 3400
_CROP = 32
_PICTURES, _EDGE_MAPS = 7, 1


def train(work: Path) -> None:
    vae = models.vae().to(memory_format=torch.channels_last)
    with torch.no_grad():
        # Start with a narrow posterior, or the first steps go to shrinking it.
        vae.encoder.conv_out.bias[models.LATENT_CHANNELS :] = -7

    def loss_at(step: int) -> Tensor:
        rng = Random(f"vae {step}")
        pictures = [_picture(rng) for _ in range(_PICTURES)]
        pictures += [scenes.edge_map(scenes.random_scene(rng).picture) for _ in range(_EDGE_MAPS)]
        if step <= _CROP_STEPS:
            pictures = [_crop(picture, rng) for picture in pictures]
        pixels = to_pixels(pictures)
        posterior = vae.encode(pixels).latent_dist
        error = vae.decode(posterior.sample()).sample - pixels
        # Tying three channels to the local colour gives the denoisers a simple space to learn.
        colour = functional.avg_pool2d(pixels[:_PICTURES], models.DOWNSCALE)
        return (
            error[:_PICTURES].abs().mean()
            + 2 * error[:_PICTURES].square().mean()
            + 0.1 * error[_PICTURES:].square().mean()
            + 0.3 * functional.mse_loss(posterior.mean[:_PICTURES, :3], colour)
            + 2e-3 * posterior.kl().mean() / posterior.mean[0].numel()
        )

    fit(vae, loss_at, steps=STEPS, lr=5e-3, checkpoint=work / "vae.pt")


def trained(work: Path) -> AutoencoderKL:
    """The trained VAE, with the shift and scale that standardise its latents."""
    vae = models.vae()
    load_weights(vae, work / "vae.pt")
    rng = Random("latent statistics")
    latents = vae.encode(to_pixels([_picture(rng) for _ in range(64)])).latent_dist.mean
    vae.register_to_config(
        shift_factor=round(latents.mean().item(), 3),
        scaling_factor=round(1 / latents.std().item(), 3),
    )
    return vae


def encode(vae: AutoencoderKL, pictures: Sequence[Picture]) -> Tensor:
    """Latents before the shift and scale, which the two pipelines apply differently."""
    batches = (to_pixels(pictures[at : at + 8]) for at in range(0, len(pictures), 8))
    return torch.cat([vae.encode(batch).latent_dist.sample() for batch in batches]).contiguous()


def flux_tokens(vae: AutoencoderKL, pictures: Sequence[Picture]) -> Tensor:
    """Latents as a Flux transformer takes them: standardised, and packed in 2 x 2 patches."""
    latents = (encode(vae, pictures) - vae.config.shift_factor) * vae.config.scaling_factor
    return functional.pixel_unshuffle(latents, 2).flatten(2).mT.contiguous()


def to_pixels(pictures: Sequence[Picture]) -> Tensor:
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def _picture(rng: Random) -> Picture:
    if rng.random() < 0.4:
        return scenes.random_scene(rng).picture
    task = scenes.random_repaint(rng)
    return task.hidden if rng.random() < 0.25 else task.solved


def _crop(picture: Picture, rng: Random) -> Picture:
    top, left = (rng.randint(0, scenes.SIZE - _CROP) for _ in range(2))
    return picture[top : top + _CROP, left : left + _CROP]
