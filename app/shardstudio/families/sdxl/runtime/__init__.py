"""SDXL's half that needs torch."""

from typing import Any

import torch

from shardstudio.checkpoints import Stack
from shardstudio.families.sdxl.runtime import clip_prompts
from shardstudio.families.sdxl.runtime.networks import NETWORKS
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.prompts import emphasis
from shardstudio.runtime.families import FamilyRuntime, Tensors

_EMBEDDINGS = (
    "prompt_embeds",
    "negative_prompt_embeds",
    "pooled_prompt_embeds",
    "negative_pooled_prompt_embeds",
)


class SdxlRuntime(FamilyRuntime):
    networks = NETWORKS
    prompt_pipeline = "StableDiffusionXLInpaintPipeline"

    def adapt(self, stack: Stack, parts: dict[str, Any], is_stock: bool) -> dict[str, Any]:
        # Upcasting works in place, which breaks other pictures in flight. A VAE that needs float32
        # has been loaded in it.
        parts["vae"].register_to_config(force_upcast=False)
        return parts | {"add_watermarker": False}

    def texts(self, stack: Stack, inputs: Prepared, prompt: str) -> dict[str, str | None]:
        """In the syntax of emphasis, whether or not they were typed in it."""
        written = str if inputs.emphasis else emphasis.literal
        return {
            "prompt": written(prompt),
            "negative_prompt": written(inputs.negative_prompt) or None,
        }

    def encode(self, pipe: Any, stack: Stack, texts: dict[str, str | None]) -> Tensors:
        parsed = {name: emphasis.parse(text or "") for name, text in texts.items()}
        tokenizers = pipe.tokenizer, pipe.tokenizer_2
        windows = {
            n: [clip_prompts.windows(t, own) for t in tokenizers] for n, own in parsed.items()
        }
        count = max(len(own) for both in windows.values() for own in both)
        if count == 1 and all(run.weight == 1 for (runs,) in parsed.values() for run in runs):
            plain = {name: texts[name] and runs[0].text for name, (runs,) in parsed.items()}
            return dict(zip(_EMBEDDINGS, pipe.encode_prompt(**plain), strict=True))
        embeddings, encoders = {}, (pipe.text_encoder, pipe.text_encoder_2)
        for name, both in windows.items():
            (first, _), (second, pooled) = (
                clip_prompts.encode(*arguments, count, pipe._execution_device)
                for arguments in zip(encoders, tokenizers, both, strict=True)
            )
            states = torch.cat([first, second], dim=-1)
            if texts[name] is None and pipe.config.force_zeros_for_empty_prompt:
                states, pooled = torch.zeros_like(states), torch.zeros_like(pooled)
            embeddings[f"{name}_embeds"] = states
            embeddings[name.replace("prompt", "pooled_prompt_embeds")] = pooled
        return embeddings

    def vae_latents(self, pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        return latents / pipe.vae.config.scaling_factor


RUNTIME = SdxlRuntime()
