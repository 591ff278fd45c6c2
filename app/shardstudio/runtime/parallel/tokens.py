"""Gives a rank its share of a model's tokens, and gathers all ranks' keys and values for it."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn

from shardstudio.planning.cost.step import GATHERS
from shardstudio.planning.plan import dealt, own_part
from shardstudio.runtime import devices
from shardstudio.runtime.attention import Processor
from shardstudio.runtime.parallel.peers import Exchange, Peers


class TokenRow(NamedTuple):
    """The arguments of a model that have an entry for each token. The states come first."""

    picture: tuple[str, ...] = ("hidden_states", "img_ids")
    text: tuple[str, ...] = ("encoder_hidden_states", "txt_ids")
    own_tokens: int = 0  # that the model puts before the others, on every rank


class TokenSplit:
    """For one model. A ControlNet's residuals stay split, as the transformer's tokens are."""

    def __init__(self, peers: Peers, row: TokenRow) -> None:
        self._peers, self._row = peers, row
        self._is_split = False  # not with fewer tokens than ranks; each then runs them all
        self._picture: list[int] = []  # tokens by rank
        self._keys: list[int] = []
        self._reached: deque[Any] = deque()  # an event for each of the last gathers

    def install(self, model: Any, *, is_denoiser: bool) -> None:
        model.register_forward_pre_hook(self._split, with_kwargs=True)
        if is_denoiser:
            model.register_forward_hook(self._join)
        for layer in model.modules():
            if isinstance(processor := getattr(layer, "processor", None), Processor):
                processor.start_gathering = self.start_gathering

    def split_input_of(self, layer: nn.Module) -> None:
        """For picture tokens that the model makes itself."""
        layer.register_forward_pre_hook(self._split_input)

    @torch.compiler.disable
    def start_gathering(self, own: torch.Tensor) -> Exchange:
        """Of keys or values, as (batch, tokens, heads, width). Their order does not matter."""
        if not self._is_split:
            return Exchange(own)
        self._keep_pace(own.device)
        # Every rank has the model's own tokens, and they must count once.
        repeated = own.shape[1] - self._keys[self._peers.rank]
        return self._peers.start_gathering(own[:, repeated:], self._keys, dim=1)

    def _keep_pace(self, device: torch.device) -> None:
        """A buffer is reused only once its exchange is done, so the host stays within one block."""
        self._reached.append(devices.mark(device))
        if len(self._reached) > GATHERS:
            self._reached.popleft().synchronize()

    def _split(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        picture, text = kwargs[self._row.picture[0]].shape[1], kwargs[self._row.text[0]].shape[1]
        self._is_split = min(picture, text) >= self._peers.count
        if not self._is_split:
            return None
        self._picture, words = dealt(picture, self._peers.shares), dealt(text, self._peers.shares)
        self._keys = [sum(pair) for pair in zip(self._picture, words, strict=True)]
        self._keys[0] += self._row.own_tokens
        parts = dict.fromkeys(self._row.picture, own_part(self._picture, self._peers.rank))
        parts |= dict.fromkeys(self._row.text, own_part(words, self._peers.rank))
        return args, kwargs | {name: kwargs[name][..., part, :] for name, part in parts.items()}

    def _split_input(self, layer: nn.Module, args: Any) -> Any:
        return (args[0][:, own_part(self._picture, self._peers.rank)],) if self._is_split else None

    def _join(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not self._is_split:
            return None
        return (self._peers.start_gathering(output[0], self._picture, dim=1).result(),)
