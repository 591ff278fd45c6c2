"""Gives a rank its share of a model's tokens, whose queries attend to all ranks' keys and values.

The order of the work hides the exchange. The values need no norm and no rotation, so they leave
first and travel while the keys are made. The keys follow in groups of heads while the queries are
made, and each group is attended to while the next one travels.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from torch import nn

from shardstudio.planning.cost.step import GATHERS
from shardstudio.planning.plan import dealt, own_part
from shardstudio.runtime import devices
from shardstudio.runtime.parallel.peers import Exchange, Peers

_HEAD_GROUPS = GATHERS - 1
_TEXT_LAYERS = {
    "q": ("add_q_proj", "norm_added_q"),
    "k": ("add_k_proj", "norm_added_k"),
    "v": ("add_v_proj", ""),
}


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
        """NCCL's buffers are reused only once it is done, so the host stays within one block."""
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


class _Travelling(NamedTuple):
    values: Exchange
    keys: list[Exchange]  # by group of heads


class Processor:
    def __init__(self, split: TokenSplit) -> None:
        self._split = split

    def _send(self, make: Callable[[str], torch.Tensor]) -> _Travelling:
        values = self._split.start_gathering(make("v"))
        groups = make("k").chunk(_HEAD_GROUPS, dim=2)
        return _Travelling(values, [self._split.start_gathering(keys) for keys in groups])


class JointProcessor(Processor):
    """For the blocks with separate layers for text and picture, in FLUX.1 and FLUX.2."""

    def __call__(self, attn: Any, picture: Any, text: Any, mask: None, rotary: Any) -> Any:
        def make(kind: str) -> torch.Tensor:
            projection, norm = _TEXT_LAYERS[kind]
            of_text = in_heads(attn, getattr(attn, projection)(text), norm)
            joined = torch.cat([of_text, projected(attn, kind, picture)], dim=1)
            return rotated(joined, kind, rotary)

        travelling = self._send(make)
        attended = attend(make("q"), travelling)
        of_text, of_picture = attended.split([text.shape[1], picture.shape[1]], dim=1)
        return attn.to_out[0](of_picture), attn.to_add_out(of_text)


def projected(attn: Any, kind: str, states: torch.Tensor) -> torch.Tensor:
    return in_heads(attn, getattr(attn, f"to_{kind}")(states), f"norm_{kind}")


def in_heads(attn: Any, states: torch.Tensor, norm: str) -> torch.Tensor:
    """Values have no norm."""
    heads = states.unflatten(-1, (-1, attn.head_dim))
    return getattr(attn, norm)(heads) if hasattr(attn, norm) else heads


def rotated(heads: torch.Tensor, kind: str, rotary: Any) -> torch.Tensor:
    return heads if kind == "v" else apply_rotary_emb(heads, rotary, sequence_dim=1)


def attend(queries: torch.Tensor, travelling: _Travelling) -> torch.Tensor:
    values = travelling.values.result().chunk(_HEAD_GROUPS, dim=2)
    groups = zip(queries.chunk(_HEAD_GROUPS, dim=2), travelling.keys, values, strict=True)
    attended = [dispatch_attention_fn(own, keys.result(), theirs) for own, keys, theirs in groups]
    return torch.cat(attended, dim=2).flatten(2)
