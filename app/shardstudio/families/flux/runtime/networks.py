"""How FLUX.1's transformer, its ControlNets and T5 are traced, cut and divided."""

import math
from typing import Any

import diffusers
import torch

from shardstudio.families.flux.runtime.fused import fuse
from shardstudio.families.flux.runtime.modulation import modulated_norms
from shardstudio.runtime import shared_networks
from shardstudio.runtime.network import (
    Cut,
    Example,
    Modules,
    Network,
    TokenRow,
    Units,
    children,
    layer_units,
    with_ends,
)

# diffusers' plan leaves these whole, which is 6 GiB too much for two 24 GB cards.
_DIVIDED_MODULATION = {
    "transformer_blocks.*.norm1.linear": "rowwise_split_input",
    "transformer_blocks.*.norm1_context.linear": "rowwise_split_input",
    "single_transformer_blocks.*.norm.linear": "rowwise_split_input",
}
_DIVIDED_T5 = {
    f"encoder.block.*.layer.*.{layer}": style
    for style, layers in (
        ("colwise", "SelfAttention.q SelfAttention.k SelfAttention.v"),
        ("colwise", "DenseReluDense.wi DenseReluDense.wi_0 DenseReluDense.wi_1"),
        ("rowwise", "SelfAttention.o DenseReluDense.wo"),
        ("heads", "SelfAttention.relative_attention_bias"),
    )
    for layer in layers.split()
}


def _divided_layers(model: Any) -> dict[str, Any]:
    return diffusers.FluxTransformer2DModel._tp_plan | _DIVIDED_MODULATION


def _transformer_arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    axes = len(config.axes_dims_rope)
    arguments: dict[str, Any] = {
        "hidden_states": example.floats(1, example.tokens, config.in_channels),
        "encoder_hidden_states": example.floats(1, text, config.joint_attention_dim),
        "pooled_projections": example.floats(1, config.pooled_projection_dim),
        "timestep": example.floats(1),
        "guidance": example.floats(1, dtype=torch.float32) if config.guidance_embeds else None,
        "img_ids": example.floats(example.tokens, axes),
        "txt_ids": example.floats(text, axes),
    }
    for name in example.subject.residuals:  # one for each block, as routing hands them over
        blocks = model.single_transformer_blocks if "single" in name else model.transformer_blocks
        arguments[name] = [example.floats(1, example.tokens, model.inner_dim) for _ in blocks]
    return arguments


def _controlnet_units(model: Any) -> Units:
    heads = children(model, "controlnet_blocks", "controlnet_single_blocks")
    pairs = zip(shared_networks.bfl_blocks(model), heads, strict=True)
    return with_ends(model, "x_embedder", [[*block, Modules((head,))] for block, head in pairs])


def _controlnet_arguments(model: Any, example: Example) -> dict[str, Any]:
    control = example.floats(1, example.tokens, model.config.in_channels)
    if model.input_hint_block is not None:  # it takes pixels, and halves them in each other layer
        scale = 2 ** (len(model.input_hint_block.blocks) // 2)
        control = example.picture(3, scale * model.config.patch_size)
    mode = example.integers(1, 1) if model.union else None
    arguments = _transformer_arguments(model, example)
    return arguments | {"controlnet_cond": control, "controlnet_mode": mode}


def _controlnet_row(model: Any) -> TokenRow:
    # Only there is a control in tokens for every kind of ControlNet.
    control = Cut("controlnet_x_embedder", by_token={0: 1})
    return TokenRow((*shared_networks.BFL_ROW.cuts, control), own_tokens=1 if model.union else 0)


def _taken_in_turn(model: Any) -> tuple[str, ...]:
    return () if model.input_hint_block is None else ("controlnet_block_samples",)


def _t5_units(model: Any) -> Units:
    stem = ("shared", "encoder.embed_tokens")
    return layer_units(model, stem, "encoder.block", "encoder.final_layer_norm")


def _t5_arguments(model: Any, example: Example) -> dict[str, Any]:
    return {"input_ids": example.integers(1, example.subject.text_tokens)}


NETWORKS = {
    **shared_networks.NETWORKS,
    "FluxTransformer2DModel": Network(
        shared_networks.bfl_units,
        _transformer_arguments,
        patch=lambda model: 2,
        fuse=fuse,
        token_row=lambda model: shared_networks.BFL_ROW,
        most_ranks=lambda model: model.config.num_attention_heads,
        divided_layers=_divided_layers,
        modulated_norms=modulated_norms,
    ),
    "FluxControlNetModel": Network(
        _controlnet_units,
        _controlnet_arguments,
        patch=lambda model: 2,
        fuse=fuse,
        most_ranks=lambda model: model.config.num_attention_heads,
        divided_layers=_divided_layers,
        modulated_norms=modulated_norms,
        token_row=_controlnet_row,
        takes_pixels=lambda model: model.input_hint_block is not None,
        taken_in_turn=_taken_in_turn,
    ),
    "T5EncoderModel": Network(
        _t5_units,
        _t5_arguments,
        sees_picture=False,
        most_ranks=lambda model: math.gcd(model.config.num_heads, model.config.d_ff),
        divided_layers=lambda model: _DIVIDED_T5,
    ),
}
