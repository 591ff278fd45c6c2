"""FLUX.1's layers that use fused kernels, in place of diffusers' own."""

from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from torch import nn

from shardstudio.runtime import kernels
from shardstudio.runtime.attention import JointProcessor, Processor, give_rotations, projected
from shardstudio.runtime.network import swap_layers


def fuse(model: Any) -> None:
    """For a transformer or a ControlNet. Every weight keeps its name."""
    give_rotations(model.pos_embed)
    for block in model.transformer_blocks:
        block.attn.set_processor(JointProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(SingleProcessor())
    swap_layers(model, (AdaLayerNormZero, AdaLayerNormZeroSingle), ModulatedNorm)


class ModulatedNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.linear, self._eps = stock.linear, stock.norm.eps

    def forward(self, states: torch.Tensor, emb: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns the normed states, and the rest of the block's gates, shifts and scales."""
        shift, scale, *others = self.linear(nn.functional.silu(emb)).split(states.shape[-1], dim=1)
        return kernels.modulated_norm(states, scale[:, None], shift[:, None], self._eps), *others


class SingleProcessor(Processor):
    _travelling: Any = None

    def send_early(self, block: Any) -> None:
        """Starts the exchange between ranks after the norm, so that it runs under the MLP too."""
        self._attn, self._rotary = block.attn, None
        block.register_forward_pre_hook(self._note_rotary, with_kwargs=True)
        block.norm.register_forward_hook(self._start)
        block.register_forward_hook(self._forget, always_call=True)

    def __call__(self, attn: Any, states: Any, text: None, mask: None, rotary: Any) -> Any:
        def make(kind: str) -> torch.Tensor:
            return projected(attn, kind, states, rotary[0])

        travelling = self._travelling or self.send(make)
        self._travelling = None
        return self.attend(make("q"), travelling)

    def _note_rotary(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._rotary = kwargs["image_rotary_emb"]

    def _start(self, norm: nn.Module, args: Any, output: Any) -> None:
        rotary: Any = self._rotary
        self._travelling = self.send(lambda kind: projected(self._attn, kind, output[0], rotary[0]))

    def _forget(self, *_: Any) -> None:
        self._rotary = self._travelling = None
