"""Cheap previews: a linear map from the current guess of the clean latents to colours."""

import functools
from typing import Any

import torch
from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.vae import SWATCH_LATENTS, SWATCHES
from shardstudio.runtime import families


class Palette:
    """Fitted to the loaded VAE by encoding a card of colour swatches, so it suits any VAE."""

    def __init__(self, pipe: Any, stack: Stack, device: torch.device) -> None:
        self._vae_latents = functools.partial(families.runtime_of(stack.family).vae_latents, pipe)
        generator = torch.Generator().manual_seed(0)
        colours = 2 * torch.rand(1, 3, SWATCHES, SWATCHES, generator=generator) - 1
        card = torch.nn.functional.interpolate(
            colours, scale_factor=SWATCH_LATENTS * stack.vae_scale
        )
        encoded = pipe.vae.encode(card.to(device))
        latents = encoded.latents if hasattr(encoded, "latents") else encoded.latent_dist.mode()
        inputs = _rows(latents[0, :, 1::SWATCH_LATENTS, 1::SWATCH_LATENTS].cpu().float())
        ridge = 1e-2 * torch.eye(inputs.shape[1])
        self._map = torch.linalg.solve(
            inputs.T @ inputs + ridge, inputs.T @ colours[0].flatten(1).T
        )

    def picture(self, step_latents: torch.Tensor, size: tuple[int, int]) -> Image.Image:
        latents = self._vae_latents(step_latents.cpu().float(), size)[0]
        colours = (_rows(latents) @ self._map).view(*latents.shape[1:], 3)
        return Image.fromarray(((colours + 1) * 127.5).clamp(0, 255).byte().numpy())


def _rows(latents: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(latents.flatten(1).T, (0, 1), value=1.0)


def clean_guess(
    scheduler: Any, prediction: torch.Tensor, timestep: Any, sample: torch.Tensor
) -> torch.Tensor:
    """A step's own latents are mostly noise until the last steps."""
    if not hasattr(scheduler, "alphas_cumprod"):  # flow matching
        return sample - float(timestep) / scheduler.config.num_train_timesteps * prediction
    alphas = scheduler.alphas_cumprod
    alpha = float(alphas[min(round(float(timestep)), len(alphas) - 1)])
    noisy = scheduler.scale_model_input(sample, timestep)
    kind = scheduler.config.get("prediction_type")
    if kind == "v_prediction":
        return alpha**0.5 * noisy - (1 - alpha) ** 0.5 * prediction
    if kind == "sample":
        return prediction
    return (noisy - (1 - alpha) ** 0.5 * prediction) / max(alpha, 1e-6) ** 0.5
