"""First-block caching, which wraps each block's ``forward`` from outside."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardstudio.routing.links import transfer
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.runtime.weights.offload import skip_when


class BlockCache(threading.local):
    """First-block caching: if the first block does what it last did, assume that the rest do.

    diffusers' own version adds ControlNet residuals a second time on skipped steps, and cannot
    span devices or threads. Here each thread, and so each picture, has a state of its own.
    """

    scales: list[float] | None = None
    change: torch.Tensor | None = None  # by the first block, on the last step run in full
    first_output: torch.Tensor | None = None
    rest: torch.Tensor | None = None  # added by all later blocks, on that step
    skipping = False

    def reset(self) -> None:
        vars(self).clear()

    def install(
        self,
        transformer: Any,
        controlnet: nn.Module | None,
        threshold: float,
        via_host: bool,
        peers: Peers | None,
    ) -> None:
        """``peers`` hold the other tokens, if those are split."""
        blocks = [*transformer.transformer_blocks, *transformer.single_transformer_blocks]
        first, *others = blocks
        first.forward = functools.partial(self._first, first.forward, threshold, peers)
        for block in others:
            block.forward = functools.partial(self._other, block.forward)
            skip_when(block, lambda: self.skipping)
        transformer.norm_out.forward = functools.partial(
            self._last, transformer.norm_out.forward, via_host
        )
        if controlnet is not None:
            controlnet.register_forward_pre_hook(self._watch_scales, with_kwargs=True)

    def _watch_scales(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        """Residuals are added after the first block, so it cannot show a control switching."""
        if kwargs["conditioning_scale"] != self.scales:
            self.scales, self.change = kwargs["conditioning_scale"], None

    def _first(
        self, forward: Callable[..., Any], threshold: float, peers: Peers | None, **kwargs: Any
    ) -> Any:
        text, self.first_output = forward(**kwargs)
        change, before = self.first_output - kwargs["hidden_states"], self.change
        self.skipping = before is not None and _is_close(change, before, threshold, peers)
        if not self.skipping:
            self.change = change
        return text, self.first_output

    def _other(self, forward: Callable[..., Any], **kwargs: Any) -> Any:
        if self.skipping:
            return kwargs["encoder_hidden_states"], kwargs["hidden_states"]
        return forward(**kwargs)

    def _last(
        self,
        forward: Callable[..., Any],
        via_host: bool,
        states: torch.Tensor,
        embedding: torch.Tensor,
    ) -> Any:
        assert self.first_output is not None
        start = self.first_output
        if start.device != states.device:
            start = transfer(start, states.device, via_host)
        if self.skipping:
            assert self.rest is not None
            return forward(start + self.rest, embedding)
        self.rest = states - start
        return forward(states, embedding)


def _is_close(
    change: torch.Tensor, before: torch.Tensor, threshold: float, peers: Peers | None
) -> bool:
    """Over all tokens, and by the same figures on every rank: one that ran on would hang."""
    if peers is None:
        return bool((change - before).abs().mean() < threshold * before.abs().mean())
    sums = [values.abs().sum(dtype=torch.float32).item() for values in (change - before, before)]
    difference, size = map(sum, zip(*peers.gather_objects(sums), strict=True))
    return difference < threshold * size
