"""Trains the Flux Kontext transformer to recolour one part of a picture, by flow matching."""

from pathlib import Path
from random import Random

import numpy as np
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from torch import Tensor, nn
from torch.nn import functional

from training import models, text, vae
from training.captions import SHAPES
from training.edits import Edit, random_edit
from training.fitting import cached, fit, load_weights
from training.vocabulary import T5_TOKENS

STEPS = 5600
# Most of the work is reading the reference, so early steps save time with few target tokens.
_SPARSE_STEPS = 4200
_SPARSE_TOKENS = 16
_BATCH = 16
_SCENES = 12_000
_SCENES_AT_ONCE = 200
_SIDE = models.LATENT_SIZE // 2
_TOKENS = _SIDE**2
_PARTS = ("background", *SHAPES)
# For each double block, the row and column at which each head first looks, from its own token.
_OFFSETS = (((0, 0), (0, 1), (1, 0), (-1, -1)), ((0, -1), (-1, 0), (1, 1), (0, 0)))


def train(work: Path, demo: Path) -> None:
    data = cached(work / "edit-data.pt", lambda: _dataset(demo / "flux"))
    torch.manual_seed(0)
    learner = _learner()
    transformer = learner["transformer"]
    _initialise(transformer)
    states: dict[str, Tensor] = {}
    transformer.get_submodule("single_transformer_blocks.1").register_forward_hook(
        lambda _, __, output: states.update(image=output[1])
    )
    side = torch.arange(_SIDE).float()
    image_ids = torch.cartesian_prod(torch.arange(2).float(), side, side)

    def loss_at(step: int) -> Tensor:
        rows = torch.randint(len(data["before"]), (_BATCH,))
        targets = torch.randperm(_TOKENS)[: _SPARSE_TOKENS if step <= _SPARSE_STEPS else _TOKENS]
        kept = torch.cat([targets, _TOKENS + torch.arange(_TOKENS)])
        clean = data["after"][rows][:, targets]
        noise = torch.randn_like(clean)
        sigma = _noise_levels()
        noisy = torch.lerp(clean, noise, sigma[:, None, None])
        (velocity,) = transformer(
            hidden_states=torch.cat([noisy, data["before"][rows]], dim=1),
            timestep=sigma,
            guidance=10 * torch.rand(_BATCH),
            encoder_hidden_states=data["tokens"][rows],
            pooled_projections=data["pooled"][rows],
            img_ids=image_ids[kept],
            txt_ids=torch.zeros(T5_TOKENS, 3),
            return_dict=False,
        )
        flow = functional.mse_loss(velocity[:, : len(targets)], noise - clean)
        parts, named = (data[key][rows][:, kept % _TOKENS] for key in ("parts", "named"))
        return flow + 0.3 * _probe_loss(learner["probe"](states["image"]), parts, named)

    fit(learner, loss_at, steps=STEPS, lr=3e-3, checkpoint=work / "edit.pt")


def trained(work: Path) -> FluxTransformer2DModel:
    learner = _learner()
    load_weights(learner, work / "edit.pt")
    return learner["transformer"]


def _learner() -> nn.ModuleDict:
    """The probe is not exported. It makes the transformer tell shapes apart much sooner."""
    transformer = models.edit_transformer()
    width = transformer.inner_dim
    probe = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(_PARTS) + 1))
    return nn.ModuleDict({"transformer": transformer, "probe": probe})


def _probe_loss(logits: Tensor, parts: Tensor, named: Tensor) -> Tensor:
    """Each token must say which part it shows, and how much of it the prompt names."""
    part_loss = functional.cross_entropy(logits[..., :-1].mT, parts.long())
    return part_loss + functional.binary_cross_entropy_with_logits(logits[..., -1], named)


@torch.no_grad()
def _initialise(transformer: FluxTransformer2DModel) -> None:
    for name, weight in transformer.named_parameters():
        # Blocks start as the identity, and guidance as having no effect.
        if any(part in name for part in ("norm1", ".norm.linear", "guidance_embedder.linear_2")):
            nn.init.zeros_(weight)
    width = transformer.inner_dim
    for block, offsets in zip(transformer.transformer_blocks, _OFFSETS, strict=True):
        _aim(block.attn, offsets, sharpness=4)
        block.attn.to_q.weight *= 0.2
        block.attn.to_k.weight *= 0.2
        # This opens the attention's gate, so the picture is heard from the first step.
        block.norm1.linear.bias[2 * width : 3 * width] = 1
    for block in transformer.single_transformer_blocks:
        _aim(block.attn, ((0, 0),) * 2, sharpness=1.7)


def _aim(attention: nn.Module, offsets: tuple[tuple[int, int], ...], sharpness: float) -> None:
    """Point heads at the reference picture near their own token, which is slow to learn.

    Under rope, a constant query and key score highest at the offset that the query is turned by.
    """
    axes = models.EDIT_ROPE_AXES
    rates = [10_000 ** -(torch.arange(0, dims, 2) / dims) for dims in axes]
    # The fastest pair repeats every 6.3 tokens, so the next one has to break the tie.
    lengths = torch.tensor([3.0, 0, 3, 4, 0, 0, 3, 4, 0, 0])
    for head, offset in enumerate(offsets):
        # 1.5 on the first axis favours the reference, from its own tokens and from the target's.
        angles = torch.cat([rate * by for rate, by in zip(rates, (1.5, *offset), strict=True)])
        for name, turn in (("to_q", angles), ("to_k", 0 * angles)):
            bias = attention.get_parameter(f"{name}.bias").view(-1, sum(axes))
            bias[head] = torch.view_as_real(torch.polar(lengths, turn)).flatten()
    for name in ("norm_q", "norm_k"):
        attention.get_parameter(f"{name}.weight").fill_(sharpness)


def _noise_levels() -> Tensor:
    """The sampler's own levels. They crowd near pure noise, where the edit is decided."""
    even = (0.08 + torch.rand(_BATCH)).clamp(max=1)
    return models.FLOW_SHIFT * even / (1 + (models.FLOW_SHIFT - 1) * even)


def _dataset(flux: Path) -> dict[str, Tensor]:
    if not flux.exists():
        raise SystemExit(f"{flux} is missing. Run the `export` stage first.")
    rng, pipeline = Random("edit"), FluxPipeline.from_pretrained(flux)
    pipeline.vae.to(memory_format=torch.channels_last)
    chunks = [
        _examples(pipeline, [random_edit(rng) for _ in range(_SCENES_AT_ONCE)], rng)
        for _ in range(_SCENES // _SCENES_AT_ONCE)
    ]
    return {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}


def _examples(pipeline: FluxPipeline, tasks: list[Edit], rng: Random) -> dict[str, Tensor]:
    before = vae.flux_tokens(pipeline.vae, [task.picture for task in tasks])
    after = vae.flux_tokens(pipeline.vae, [task.solved for task in tasks])
    # Encoding is the slow part, so each pair of pictures also serves backwards.
    undone = {row: undo for row, task in enumerate(tasks) if (undo := task.undo())}
    tasks = [*tasks, *undone.values()]
    encoders = nn.ModuleDict({"clip": pipeline.text_encoder, "t5": pipeline.text_encoder_2})
    masks = torch.from_numpy(np.stack([task.mask for task in tasks])).float()
    return {
        "before": torch.cat([before, after[list(undone)]]),
        "after": torch.cat([after, before[list(undone)]]),
        "parts": torch.stack([_token_parts(task) for task in tasks]),
        "named": functional.adaptive_avg_pool2d(masks, _SIDE).flatten(1),
        **text.flux_embeddings(encoders, [task.varied_prompt(rng) for task in tasks]),
    }


def _token_parts(task: Edit) -> Tensor:
    """Each token's index in `_PARTS`. A shape wins a token of which it covers a tenth."""
    shares = torch.zeros(len(_PARTS), _SIDE, _SIDE)
    shares[0] = 0.1
    for shape, cover in task.covers.items():
        pooled = functional.adaptive_avg_pool2d(torch.from_numpy(cover)[None], _SIDE)
        shares[_PARTS.index(shape)] = pooled[0]
    return shares.argmax(0).flatten().byte()
