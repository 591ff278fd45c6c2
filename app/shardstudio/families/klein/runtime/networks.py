"""How klein's transformer, its VAE and Qwen3 are traced and cut."""

from typing import Any

import torch

from shardstudio.runtime.network import Example, Network, Units, layer_units
from shardstudio.runtime.shared_networks import AUTOENCODER, bfl_units


def _transformer_arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    axes = len(config.axes_dims_rope)
    return {
        "hidden_states": example.floats(1, example.tokens, config.in_channels),
        "encoder_hidden_states": example.floats(1, text, config.joint_attention_dim),
        "timestep": example.floats(1),
        "guidance": example.floats(1, dtype=torch.float32) if config.guidance_embeds else None,
        "img_ids": example.integers(example.tokens, axes),
        "txt_ids": example.integers(text, axes),
    }


def _qwen_units(model: Any) -> Units:
    return layer_units(model, ("embed_tokens", "rotary_emb"), "layers", "norm")


def _qwen_arguments(model: Any, example: Example) -> dict[str, Any]:
    return {
        "input_ids": example.integers(1, example.subject.text_tokens),
        "attention_mask": example.integers(1, example.subject.text_tokens),
        "output_hidden_states": True,
        "use_cache": False,
    }


NETWORKS = {
    "Flux2Transformer2DModel": Network(bfl_units, _transformer_arguments, patch=lambda model: 2),
    "Qwen3Model": Network(_qwen_units, _qwen_arguments, sees_picture=False),
    "AutoencoderKLFlux2": AUTOENCODER,
}
