"""Lets a Flux ControlNet run on one card while the transformer starts on another.

diffusers makes all residuals after the ControlNet's last block. Here each is made right after its
own block, and travels on side streams, so the transformer waits only for the one that it adds next.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardstudio.routing.links import transfer
from shardstudio.runtime import devices
from shardstudio.runtime.devices import DeviceLocks


@dataclass
class _Output:
    """Of one head of a ControlNet, perhaps not yet computed."""

    copies: dict[torch.device, torch.Tensor]  # the original first
    ready: Any  # an event


@dataclass
class _Residual:
    """Notes how diffusers scales and sums residuals, and does so where the result is added."""

    fetch: Callable[[_Output, torch.device], torch.Tensor]
    terms: list[tuple[_Output, float]]

    def __mul__(self, scale: float) -> "_Residual":
        return _Residual(self.fetch, [(output, old * scale) for output, old in self.terms])

    def __add__(self, other: "_Residual") -> "_Residual":
        return _Residual(self.fetch, self.terms + other.terms)

    def __radd__(self, states: torch.Tensor) -> torch.Tensor:
        scaled = (self.fetch(output, states.device) * scale for output, scale in self.terms)
        return states + functools.reduce(torch.add, scaled)


@dataclass
class _Step(threading.local):
    made: dict[nn.Module, _Residual] = field(default_factory=dict)  # by head, until it is called
    outputs: list[_Output] = field(default_factory=list)
    side_streams: dict[torch.device, Any] = field(default_factory=dict)


class EarlyResiduals:
    def __init__(self, locks: DeviceLocks, via_host: bool) -> None:
        self._locks, self._via_host, self._step = locks, via_host, _Step()

    def install(self, nets: Sequence[Any], transformer: nn.Module) -> None:
        for net in nets:
            blocks = (*net.transformer_blocks, *net.single_transformer_blocks)
            heads = (*net.controlnet_blocks, *net.controlnet_single_blocks)
            for block, head in zip(blocks, heads, strict=True):
                head.forward = functools.partial(self._head, head, head.forward)
                block.register_forward_hook(functools.partial(self._after_block, head))
            net.register_forward_hook(lambda *_: self._locks.release(wait=False))
        transformer.register_forward_hook(lambda *_: self.reset())

    def reset(self) -> None:
        """Frees this thread's residuals, which the pipeline would keep for another step."""
        for output in self._step.outputs:
            output.copies.clear()
        self._step.made, self._step.outputs = {}, []

    def _after_block(self, head: nn.Module, block: nn.Module, args: Any, states: Any) -> None:
        self._step.made[head] = head(states[1])

    def _head(self, head: nn.Module, forward: Callable[..., Any], states: Any) -> _Residual:
        if made := self._step.made.pop(head, None):
            return made
        tensor = forward(states)
        self._step.outputs.append(_Output({tensor.device: tensor}, devices.mark(tensor.device)))
        return _Residual(self._fetch, [(self._step.outputs[-1], 1)])

    def _fetch(self, output: _Output, target: torch.device) -> torch.Tensor:
        if target not in output.copies:
            source, tensor = next(iter(output.copies.items()))
            runtime = devices.runtime(target)
            sending, receiving = self._side_stream(source), self._side_stream(target)
            output.ready.wait(sending)
            # A copy makes the current streams of both cards wait, so those must be side streams.
            with runtime.stream(sending), runtime.stream(receiving):
                copy = output.copies[target] = transfer(tensor, target, self._via_host)
            computing = runtime.current_stream(target)
            computing.wait_stream(receiving)
            tensor.record_stream(sending)
            copy.record_stream(computing)
        return output.copies[target]

    def _side_stream(self, device: torch.device) -> Any:
        if device not in self._step.side_streams:
            self._step.side_streams[device] = devices.runtime(device).Stream(device)
        return self._step.side_streams[device]
