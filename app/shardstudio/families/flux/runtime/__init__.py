"""FLUX.1's half that needs torch."""

import functools
from typing import Any

import diffusers
import torch

from shardstudio.checkpoints import Stack
from shardstudio.families.flux.runtime.block_cache import BlockCache
from shardstudio.families.flux.runtime.early_residuals import EarlyResiduals
from shardstudio.families.flux.runtime.modulation import Modulation
from shardstudio.families.flux.runtime.networks import NETWORKS
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime.controlnets import skip_idle_controls
from shardstudio.runtime.families import FamilyRuntime, Loaded, PictureState, Tensors


class FluxRuntime(FamilyRuntime):
    networks = NETWORKS
    basic_pipeline = "FluxPipeline"
    modulation_once = Modulation

    def adapt(self, stack: Stack, parts: dict[str, Any], is_stock: bool) -> dict[str, Any]:
        nets = [parts[name] for name in stack.controlnets]
        cast = functools.partial(_cast_latents, parts["transformer"].x_embedder.weight.dtype)
        for model in (parts["transformer"], *nets):
            model.register_forward_pre_hook(cast, with_kwargs=True)
        if not nets:
            return parts
        # Always a list, so that one control and two take the same path.
        controlnet = diffusers.FluxMultiControlNetModel(nets)
        if not is_stock:
            skip_idle_controls(controlnet, (None, None), "controlnet_cond", "controlnet_mode")
        return parts | {"controlnet": controlnet}

    def token_count(self, pipe: Any, text: str) -> int:
        return len(pipe.tokenizer_2(text).input_ids)

    def encode(
        self, pipe: Any, stack: Stack, texts: dict[str, str | None], inputs: Prepared
    ) -> Tensors:
        embeds, pooled, _ = pipe.encode_prompt(**texts, max_sequence_length=stack.text_tokens)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def vae_latents(self, pipe: Any, latents: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        config = pipe.vae.config
        unpacked = pipe._unpack_latents(latents, size[1], size[0], pipe.vae_scale_factor)
        return unpacked / config.scaling_factor + (config.get("shift_factor") or 0)

    def speed_up(self, loaded: Loaded) -> list[PictureState]:
        hardware, transformer = loaded.hardware, loaded.models["transformer"]
        for name in (*loaded.stack.controlnets, "transformer") if loaded.token_peers else ():
            for block in loaded.models[name].single_transformer_blocks:
                block.attn.processor.send_early(block)
        cache, residuals = BlockCache(), EarlyResiduals(loaded.locks, hardware.via_host)
        if threshold := hardware.block_cache:
            controlnet = loaded.parts.get("controlnet")
            cache.install(transformer, controlnet, threshold, hardware.via_host, loaded.token_peers)
        if loaded.plan.mode.control_beside:
            residuals.install([loaded.models[net] for net in loaded.stack.controlnets], transformer)
        return [cache, residuals]


def _cast_latents(dtype: torch.dtype, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Whatever has been through the VAE comes in its precision, which may be wider."""
    names = kwargs.keys() & {"hidden_states", "controlnet_cond"}
    return args, kwargs | {name: kwargs[name].to(dtype) for name in names}


RUNTIME = FluxRuntime()
