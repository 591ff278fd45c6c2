"""Each of two ranks runs one half of classifier-free guidance."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.routing.containers import map_tensors
from shardstudio.runtime.parallel import Hooks


class HalfOfGuidance(Hooks):
    _halved = False

    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        for name in (*stack.controlnets, stack.denoiser):
            models[name].register_forward_pre_hook(self._halve, with_kwargs=True)
        models[stack.denoiser].register_forward_hook(self._join)

    def _halve(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        latents = args[0] if args else kwargs["sample"]
        self._halved = len(latents) == 2  # at guidance 1 or less there is no second half
        return map_tensors(self._own_half, (args, kwargs)) if self._halved else None

    def _own_half(self, tensor: torch.Tensor) -> torch.Tensor:
        """A ControlNet's residuals are halves already."""
        has_both = tensor.dim() > 1 and len(tensor) == 2
        return tensor.chunk(2)[self.peers.rank] if has_both else tensor

    def _join(self, _: nn.Module, args: Any, output: Any) -> Any:
        return (self.peers.gather(output[0]),) if self._halved else output
