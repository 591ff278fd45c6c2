"""FLUX.2 klein."""

from typing import Any

import torch

from shardstudio.checkpoints import Stack
from shardstudio.families.klein.family import TEXT_LAYERS
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime.families import Tensors

PIPELINE = "Flux2KleinPipeline"
BLOCKS = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")


def adapt(stack: Stack, parts: dict[str, Any], home: torch.device | None) -> dict[str, Any]:
    return parts


def texts(stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
    guided = inputs.guidance > 1 and not stack.options.get("is_distilled")
    return {"prompt": prompt, "negative_prompt": ""} if guided else {"prompt": prompt}


def token_count(pipe: Any, text: str) -> int:
    """With the words of the chat template round it."""
    chat = pipe.tokenizer.apply_chat_template(
        [{"role": "user", "content": text}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    return len(pipe.tokenizer(chat).input_ids)


def encode(pipe: Any, stack: Stack, texts: dict[str, str | None]) -> Tensors:
    options = {"max_sequence_length": stack.text_tokens, "text_encoder_out_layers": TEXT_LAYERS}
    return {
        f"{name}_embeds": pipe.encode_prompt(text, **options)[0] for name, text in texts.items()
    }


def vae_latents(pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    statistics, patch = pipe.vae.bn, 2 * pipe.vae_scale_factor
    deviation = (statistics.running_var + pipe.vae.config.batch_norm_eps).sqrt()
    latents = latents * deviation.to(latents) + statistics.running_mean.to(latents)
    grid = latents.transpose(1, 2).unflatten(2, (size[1] // patch, size[0] // patch))
    return pipe._unpatchify_latents(grid)
