"""Each of two ranks runs one half of classifier-free guidance."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.routing.containers import map_tensors
from shardstudio.runtime.parallel import Hooks


class HalfOfGuidance(Hooks):
    _halved = False

    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        denoiser = models[stack.denoiser]
        denoiser.register_forward_pre_hook(self._halve, with_kwargs=True)
        denoiser.register_forward_hook(self._join)

    def _halve(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._halved = len(args[0]) == 2  # at guidance 1 or less there is no second half
        if not self._halved:
            return None
        rank = self.peers.rank
        return map_tensors(lambda t: t.chunk(2)[rank] if t.dim() > 1 else t, (args, kwargs))

    def _join(self, _: nn.Module, args: Any, output: Any) -> Any:
        return (self.peers.gather(output[0]),) if self._halved else output
