"""How Krea 2's transformer is fused, traced and cut."""

import functools
from typing import Any

import torch
from diffusers.models.transformers.transformer_krea2 import Krea2RMSNorm
from torch import nn

from shardstudio.runtime import qwen_text, wan_vae
from shardstudio.runtime.attention import Processor, give_rotations, projected
from shardstudio.runtime.network import (
    Cut,
    Example,
    Network,
    TokenRow,
    Units,
    block_units,
    swap_layers,
    with_ends,
)

_FUSED_AT_ONCE = 64  # tokens of a prompt


class _Norm(nn.Module):
    """In one kernel, where diffusers' own makes two copies in float32."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.eps

    def gain(self, dtype: torch.dtype) -> torch.Tensor:
        return (self.weight + 1).to(dtype)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return nn.functional.rms_norm(states, states.shape[-1:], self.gain(states.dtype), self.eps)


class _GatedProcessor(Processor):
    def __call__(self, attn: Any, states: Any, mask: None, rotary: Any) -> Any:
        def make(kind: str) -> torch.Tensor:
            return projected(attn, kind, states, rotary[0])

        travelling = self.send(make)
        queries, gate = make("q"), attn.to_gate(states).sigmoid_()
        attended = self.attend(queries, travelling)
        del queries, travelling
        return attn.to_out[0](gate.mul_(attended))


def _drop_padding(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """No token attends to it, and all of the text is at position 0, so nothing else changes."""
    if (mask := kwargs.get("encoder_attention_mask")) is None:
        return None
    (is_text,) = mask
    text = kwargs["encoder_hidden_states"][:, is_text]
    # A pipeline makes these for the prompt, and the negative prompt may have another length.
    of_picture = kwargs["position_ids"][-kwargs["hidden_states"].shape[1] :]
    ids = nn.functional.pad(of_picture, (0, 0, text.shape[1], 0))
    changes = {"encoder_hidden_states": text, "position_ids": ids, "encoder_attention_mask": None}
    return args, kwargs | changes


def _in_parts(forward: Any, tokens: torch.Tensor) -> torch.Tensor:
    """These blocks take each token alone, and for a long prompt would need more than a step."""
    return torch.cat([forward(part) for part in tokens.split(_FUSED_AT_ONCE)])


def _fuse(model: Any) -> None:
    model.register_forward_pre_hook(_drop_padding, with_kwargs=True)
    give_rotations(model.rotary_emb)
    swap_layers(model, Krea2RMSNorm, _Norm)
    for block in model.text_fusion.layerwise_blocks:
        block.forward = functools.partial(_in_parts, block.forward)
    for block in model.transformer_blocks:
        block.attn.set_processor(_GatedProcessor())


def _units(model: Any) -> Units:
    return with_ends(model, "img_in", block_units(model, "transformer_blocks"), ("final_layer",))


def _arguments(model: Any, example: Example) -> dict[str, Any]:
    config, text = model.config, example.subject.text_tokens
    return {
        "hidden_states": example.floats(1, example.tokens, config.in_channels),
        "encoder_hidden_states": example.floats(
            1, text, config.num_text_layers, config.text_hidden_dim
        ),
        "timestep": example.floats(1),
        "position_ids": example.floats(text + example.tokens, 3, dtype=torch.float32),
    }


def _token_row(model: Any) -> TokenRow:
    cuts = Cut(r"transformer_blocks\.0", (0,)), Cut(r"transformer_blocks\.\d+", by_token={2: 0})
    return TokenRow(cuts, joined=rf"transformer_blocks\.{len(model.transformer_blocks) - 1}")


NETWORKS = {
    **qwen_text.NETWORKS,
    "AutoencoderKLQwenImage": wan_vae.NETWORK,
    "Krea2Transformer2DModel": Network(
        _units, _arguments, patch=lambda model: 2, fuse=_fuse, token_row=_token_row
    ),
}
