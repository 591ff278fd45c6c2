"""How SDXL's networks are traced and cut."""

from typing import Any

import torch

from shardstudio.runtime import shared_networks
from shardstudio.runtime.network import (
    Example,
    Modules,
    Network,
    Units,
    children,
    present,
    with_ends,
)


def _units(model: Any) -> Units:
    """A unit is a resnet with its attention, and the resampler that follows."""
    units = []
    middle = present(model, "mid_block")
    for path in (*children(model, "down_blocks"), *middle, *children(model, "up_blocks")):
        block = model.get_submodule(path)
        layers = [[resnet] for resnet in children(block, "resnets")]
        if path == "mid_block":
            layers = [children(block, "resnets")]
        for index, attention in enumerate(children(block, *present(block, "attentions"))):
            if block.attentions[index] is not None:
                layers[min(index, len(layers) - 1)].append(attention)
        layers[-1] += children(block, *present(block, "downsamplers", "upsamplers"))
        for layer in layers:
            units.append([Modules(tuple(f"{path}.{name}" for name in layer), is_block=True)])
    return with_ends(model, "conv_in", units, present(model, "conv_norm_out", "conv_out"))


def _patch(model: Any) -> int:
    return 2**model.num_upsamplers


def _arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    guidance = config.time_cond_proj_dim
    return {
        "sample": example.picture(config.in_channels, _patch(model), batch=2),
        "timestep": example.floats(dtype=torch.float32),
        "encoder_hidden_states": example.floats(2, text, config.cross_attention_dim),
        "timestep_cond": example.floats(2, guidance) if guidance else None,
        "added_cond_kwargs": {
            "text_embeds": example.floats(2, pooled),
            "time_ids": example.floats(2, 6),
        },
    }


NETWORKS = {
    **shared_networks.NETWORKS,
    "CLIPTextModelWithProjection": shared_networks.CLIP,
    "UNet2DConditionModel": Network(_units, _arguments, _patch, batch=2),
}
