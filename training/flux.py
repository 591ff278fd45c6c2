"""Trains the Flux transformer and its ControlNet together, by flow matching."""

from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn

from training import models, scenes, text, vae
from training.captions import SHAPES, Meaning, varied_caption
from training.fitting import cached, fit, load_weights
from training.vocabulary import T5_TOKENS

STEPS = 5400
_BATCH = 16
_SCENES = 12_000


def train(work: Path) -> None:
    data = cached(work / "flux-data.pt", lambda: _dataset(work))
    torch.manual_seed(0)
    denoisers = models.flux_denoisers()
    for name, weight in denoisers.named_parameters():
        # Blocks start as the identity, and guidance as having no effect.
        if any(part in name for part in ("norm1", ".norm.linear", "guidance_embedder.linear_2")):
            nn.init.zeros_(weight)
    # Training from scratch has no base model to protect, so the control is heard from the start.
    nn.init.normal_(denoisers.get_parameter("controlnet.controlnet_x_embedder.weight"), std=0.2)
    side = torch.arange(models.LATENT_SIZE // 2).float()
    image_ids = torch.cartesian_prod(torch.zeros(1), side, side)

    def loss_at(step: int) -> Tensor:
        rows = torch.randint(_SCENES, (_BATCH,))
        clean = data["latents"][rows]
        noise = torch.randn_like(clean)
        sigma = _noise_levels()
        inputs = {
            "hidden_states": torch.lerp(clean, noise, sigma[:, None, None]),
            "timestep": sigma,
            "guidance": 10 * torch.rand(_BATCH),
            "encoder_hidden_states": data["tokens"][rows],
            "pooled_projections": data["pooled"][rows],
            "img_ids": image_ids,
            "txt_ids": torch.zeros(T5_TOKENS, 3),
            "return_dict": False,
        }
        # Some samples have no control, so that a scale of 0 still draws something.
        scale = (0.6 + 0.5 * torch.rand(_BATCH, 1, 1)) * (torch.rand(_BATCH, 1, 1) > 0.15)
        residuals, _ = denoisers["controlnet"](
            controlnet_cond=data["edges"][rows], conditioning_scale=scale, **inputs
        )
        (velocity,) = denoisers["transformer"](controlnet_block_samples=residuals, **inputs)
        # Their large, irreducible error would otherwise drown out the rest.
        weight = torch.where(scale > 0, 1.0, 0.4)
        return (weight * (velocity - (noise - clean)).square()).mean()

    fit(denoisers, loss_at, steps=STEPS, lr=3e-3, checkpoint=work / "flux.pt")


def trained(work: Path) -> nn.ModuleDict:
    denoisers = models.flux_denoisers()
    load_weights(denoisers, work / "flux.pt")
    return denoisers


def _noise_levels() -> Tensor:
    """The sampler's own levels. They crowd near pure noise, where the picture is decided."""
    even = (0.08 + torch.rand(_BATCH)).clamp(max=1)
    return models.FLOW_SHIFT * even / (1 + (models.FLOW_SHIFT - 1) * even)


def _dataset(work: Path) -> dict[str, Tensor]:
    rng, autoencoder = Random("flux"), vae.trained(work)
    drawn = [scenes.random_scene(rng) for _ in range(_SCENES)]
    return {
        "latents": vae.flux_tokens(autoencoder, [scene.picture for scene in drawn]),
        "edges": vae.flux_tokens(autoencoder, [scenes.edge_map(scene.picture) for scene in drawn]),
        **text.flux_embeddings(text.trained(work), [_caption(scene, rng) for scene in drawn]),
    }


def _caption(scene: scenes.Scene, rng: Random) -> str:
    meaning = Meaning(
        colour=scene.colour if rng.random() < 0.93 else None,
        shape=scene.shape if scene.shape in SHAPES and rng.random() < 0.8 else None,
        background=scene.background if rng.random() < 0.75 else None,
    )
    return varied_caption(meaning, rng)
