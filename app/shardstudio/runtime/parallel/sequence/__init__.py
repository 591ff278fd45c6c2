"""Each rank holds the whole model, and runs a share of the tokens and of the VAE's rows."""

from collections.abc import Mapping
from typing import Any

from shardstudio.checkpoints import Stack
from shardstudio.runtime.families import runtime_of
from shardstudio.runtime.parallel.hooks import Hooks
from shardstudio.runtime.parallel.sequence.bands import share_vae


class ShareOfTokens(Hooks):
    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        family = runtime_of(stack.family)
        for name in (stack.denoiser, *stack.controlnets):
            family.split_tokens(models[name], self.peers, is_denoiser=name == stack.denoiser)
        share_vae(models["vae"], self.peers)
