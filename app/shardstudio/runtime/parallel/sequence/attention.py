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
from torch import nn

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


class _Processor:
    def __init__(self, split: TokenSplit) -> None:
        self._split = split

    def _send(self, make: Callable[[str], torch.Tensor]) -> _Travelling:
        values = self._split.start_gathering(make("v"))
        groups = make("k").chunk(_HEAD_GROUPS, dim=2)
        return _Travelling(values, [self._split.start_gathering(keys) for keys in groups])


class JointProcessor(_Processor):
    """For the blocks with separate layers for text and picture, in FLUX.1 and FLUX.2."""

    def __call__(self, attn: Any, picture: Any, text: Any, mask: None, rotary: Any) -> Any:
        def make(kind: str) -> torch.Tensor:
            projection, norm = _TEXT_LAYERS[kind]
            of_text = _heads(attn, getattr(attn, projection)(text), norm)
            joined = torch.cat([of_text, _projected(attn, kind, picture)], dim=1)
            return _rotated(joined, kind, rotary)

        travelling = self._send(make)
        attended = _attend(make("q"), travelling)
        of_text, of_picture = attended.split([text.shape[1], picture.shape[1]], dim=1)
        return attn.to_out[0](of_picture), attn.to_add_out(of_text)


class SingleProcessor(_Processor):
    """For FLUX.1's single blocks. Hooks start the exchange early, so it runs under the MLP too."""

    def __init__(self, split: TokenSplit, block: Any) -> None:
        super().__init__(split)
        self._attn = block.attn
        self._rotary: Any = None
        self._travelling: Any = None
        block.register_forward_pre_hook(self._note_rotary, with_kwargs=True)
        block.norm.register_forward_hook(self._start)
        block.register_forward_hook(self._forget, always_call=True)

    def __call__(self, attn: Any, states: Any, text: None, mask: None, rotary: Any) -> Any:
        travelling, self._travelling = self._travelling, None
        return _attend(_rotated(_projected(attn, "q", states), "q", rotary), travelling)

    def _note_rotary(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._rotary = kwargs["image_rotary_emb"]

    def _start(self, norm: nn.Module, args: Any, output: Any) -> None:
        self._travelling = self._send(
            lambda kind: _rotated(_projected(self._attn, kind, output[0]), kind, self._rotary)
        )

    def _forget(self, *_: Any) -> None:
        self._rotary = self._travelling = None


class FusedProcessor(_Processor):
    """For FLUX.2's single blocks, where one layer feeds both the attention and the MLP."""

    def __call__(self, attn: Any, states: Any, mask: None, rotary: Any) -> Any:
        fused, width = attn.to_qkv_mlp_proj(states), attn.inner_dim

        def make(kind: str) -> torch.Tensor:
            own = fused.narrow(-1, "qkv".index(kind) * width, width)
            return _rotated(_heads(attn, own, f"norm_{kind}"), kind, rotary)

        travelling = self._send(make)
        queries, of_mlp = make("q"), attn.mlp_act_fn(fused[..., 3 * width :])
        return attn.to_out(torch.cat([_attend(queries, travelling), of_mlp], dim=-1))


def share_attention(model: Any, split: TokenSplit) -> None:
    for block in model.transformer_blocks:
        block.attn.set_processor(JointProcessor(split))
    for block in model.single_transformer_blocks:
        is_fused = hasattr(block.attn, "to_qkv_mlp_proj")
        block.attn.set_processor(
            FusedProcessor(split) if is_fused else SingleProcessor(split, block)
        )


def _projected(attn: Any, kind: str, states: torch.Tensor) -> torch.Tensor:
    return _heads(attn, getattr(attn, f"to_{kind}")(states), f"norm_{kind}")


def _heads(attn: Any, projected: torch.Tensor, norm: str) -> torch.Tensor:
    """Values have no norm."""
    heads = projected.unflatten(-1, (-1, attn.head_dim))
    return getattr(attn, norm)(heads) if hasattr(attn, norm) else heads


def _rotated(heads: torch.Tensor, kind: str, rotary: Any) -> torch.Tensor:
    return heads if kind == "v" else apply_rotary_emb(heads, rotary, sequence_dim=1)


def _attend(queries: torch.Tensor, travelling: _Travelling) -> torch.Tensor:
    values = travelling.values.result().chunk(_HEAD_GROUPS, dim=2)
    groups = zip(queries.chunk(_HEAD_GROUPS, dim=2), travelling.keys, values, strict=True)
    attended = [dispatch_attention_fn(own, keys.result(), theirs) for own, keys, theirs in groups]
    return torch.cat(attended, dim=2).flatten(2)
