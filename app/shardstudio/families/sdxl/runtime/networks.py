"""How SDXL's networks are traced and cut."""

import itertools
from dataclasses import replace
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

_DOWN, _MIDDLE = "down_block_additional_residuals", "mid_block_additional_residual"


def _layers(model: Any) -> list[tuple[str, ...]]:
    """Each is a resnet with its attention, and the resampler that follows."""
    found = []
    downs, ups = (children(model, *present(model, name)) for name in ("down_blocks", "up_blocks"))
    for path in (*downs, *present(model, "mid_block"), *ups):
        block = model.get_submodule(path)
        layers = [[resnet] for resnet in children(block, "resnets")]
        if path == "mid_block":
            layers = [children(block, "resnets")]
        for index, attention in enumerate(children(block, *present(block, "attentions"))):
            if block.attentions[index] is not None:
                layers[min(index, len(layers) - 1)].append(attention)
        layers[-1] += children(block, *present(block, "downsamplers", "upsamplers"))
        found += [tuple(f"{path}.{name}" for name in layer) for layer in layers]
    return found


def _unet_units(model: Any) -> Units:
    units = [[Modules(paths, is_block=True)] for paths in _layers(model)]
    return with_ends(model, "conv_in", units, present(model, "conv_norm_out", "conv_out"))


def _controlnet_units(model: Any) -> Units:
    """A head lies with the layer whose output it takes."""
    heads = iter([*children(model, "controlnet_down_blocks"), "controlnet_mid_block"])
    units: Units = []
    for paths in _layers(model):
        # The stem has an output too, and so has each downsampler.
        count = 1 + (not units) + ("downsamplers" in paths[-1])
        own = tuple(itertools.islice(heads, count))
        units.append([Modules(paths, is_block=True), Modules(own)])
    return with_ends(model, "conv_in", units)


def _patch(model: Any) -> int:
    return 2 ** (len(model.down_blocks) - 1)


def _arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    guidance = config.get("time_cond_proj_dim")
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


def _unet_arguments(model: Any, example: Example) -> dict[str, Any]:
    if not example.subject.residuals:
        return _arguments(model, example)
    widths, scale = model.config.block_out_channels, _patch(model)
    skips = [(widths[0], scale)]
    for width, block in zip(widths, model.down_blocks, strict=True):
        skips += [(width, scale)] * len(block.resnets)
        if block.downsamplers:
            scale //= 2
            skips.append((width, scale))
    *down, middle = (example.picture(*skip, batch=2) for skip in (*skips, skips[-1]))
    return _arguments(model, example) | {_DOWN: down, _MIDDLE: middle}


def _plain_arguments(model: Any, example: Example) -> dict[str, Any]:
    scale = 2 ** (len(model.controlnet_cond_embedding.blocks) // 2)  # each other layer halves it
    control = example.picture(3, scale * _patch(model), batch=2)
    return _arguments(model, example) | {"controlnet_cond": control}


def _union_arguments(model: Any, example: Example) -> dict[str, Any]:
    arguments = _plain_arguments(model, example)
    return arguments | {
        "controlnet_cond": [arguments["controlnet_cond"]],
        "control_type": example.floats(2, model.config.num_control_type),
        "control_type_idx": [0],
    }


_CONTROLNET = Network(
    _controlnet_units,
    _plain_arguments,
    _patch,
    batch=2,
    takes_pixels=lambda model: True,
    residual_name=lambda output: _DOWN if output == "down_block_res_samples" else _MIDDLE,
)
NETWORKS = {
    **shared_networks.NETWORKS,
    "CLIPTextModelWithProjection": shared_networks.CLIP,
    "UNet2DConditionModel": Network(_unet_units, _unet_arguments, _patch, batch=2),
    "ControlNetModel": _CONTROLNET,
    "ControlNetUnionModel": replace(_CONTROLNET, arguments=_union_arguments),
}
