"""Each rank holds the whole model, and runs a share of the tokens and of the VAE's rows."""

from collections.abc import Mapping
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.runtime.parallel.hooks import Hooks
from shardstudio.runtime.parallel.sequence.attention import share_attention
from shardstudio.runtime.parallel.sequence.bands import share_vae
from shardstudio.runtime.parallel.sequence.tokens import TokenSplit


class ShareOfTokens(Hooks):
    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        for name in (stack.denoiser, *stack.controlnets):
            split = TokenSplit(self.peers)
            split.install(models[name], is_denoiser=name == stack.denoiser)
            share_attention(models[name], split)
        share_vae(models["vae"], self.peers)


hooks = ShareOfTokens
