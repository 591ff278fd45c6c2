"""Each of two ranks runs one half of classifier-free guidance."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardstudio.checkpoints import Stack
from shardstudio.routing.containers import map_tensors, tensors_in
from shardstudio.runtime.parallel import Hooks


class HalfOfGuidance(Hooks):
    """The halves are the rows of one batch, or else two calls of the denoiser."""

    _halved = False

    def install(self, stack: Stack, models: Mapping[str, Any]) -> None:
        if not stack.family.batches_guidance:
            denoiser = models[stack.denoiser]
            denoiser.forward = functools.partial(self._one_of_two_calls, denoiser.forward)
            return
        for name in (*stack.controlnets, stack.denoiser):
            models[name].register_forward_pre_hook(self._halve, with_kwargs=True)
        models[stack.denoiser].register_forward_hook(self._join)

    def start_picture(self, *, is_guided: bool) -> None:
        self._is_guided = is_guided
        self._promised: list[torch.Tensor] = []

    def _one_of_two_calls(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """A pipeline reads neither result before it has both, so the first is filled in later."""
        if not self._is_guided:
            return forward(*args, **kwargs)
        result = map_tensors(torch.empty_like, args[0] if args else kwargs["hidden_states"])
        (promised,) = tensors_in(result)
        if len(self._promised) == self.peers.rank:
            (output,) = tensors_in(forward(*args, **kwargs)[0])
            # A model may also return its prompt's tokens, or leave out its references'.
            self._own = output[..., -promised.shape[-2] :, :]
        self._promised.append(promised)
        if len(self._promised) == self.peers.count:
            for target, half in zip(
                self._promised, self.peers.gather(self._own[None]), strict=True
            ):
                target[..., -half.shape[-2] :, :] = half
            self._promised.clear()
            del self._own
        return (result,)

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
