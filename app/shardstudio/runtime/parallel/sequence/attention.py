"""Attention processors in which a rank's queries attend to every rank's keys and values.

The order of the work hides the exchange. The values need no norm and no rotation, so they leave
first and travel while the keys are made. The keys follow in groups of heads while the queries are
made, and each group is attended to while the next one travels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb

from shardstudio.planning.cost.step import GATHERS
from shardstudio.runtime.parallel.peers import Exchange
from shardstudio.runtime.parallel.sequence.tokens import TokenSplit

_HEAD_GROUPS = GATHERS - 1
_TEXT_LAYERS = {
    "q": ("add_q_proj", "norm_added_q"),
    "k": ("add_k_proj", "norm_added_k"),
    "v": ("add_v_proj", ""),
}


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
