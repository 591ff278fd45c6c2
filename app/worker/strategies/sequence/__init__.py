"""Each rank holds the whole model, and runs a share of the tokens and of the VAE's rows."""

from collections.abc import Mapping
from typing import Any

from app.checkpoints import Stack
from app.worker.strategies.hooks import Hooks
from app.worker.strategies.sequence.attention import share_attention
from app.worker.strategies.sequence.bands import share_vae
from app.worker.strategies.sequence.tokens import TokenSplit


class ShareOfTokens(Hooks):
    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        for name in (stack.denoiser, *stack.controlnets):
            split = TokenSplit(self.peers)
            split.install(models[name], is_denoiser=name == stack.denoiser)
            share_attention(models[name], split)
        share_vae(models["vae"], self.peers)


hooks = ShareOfTokens
