"""Attention with a fused norm and rotation, for one card or for a rank's share of the tokens.

Between ranks, the order of the work hides the exchange. Keys and values travel in groups of heads,
and each group is attended to while the next one travels. The first values need no norm, so they
leave while the keys are made, and the queries are made last.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import nn

from shardstudio.planning.cost.step import HEAD_GROUPS
from shardstudio.runtime import kernels
from shardstudio.runtime.parallel.peers import Exchange

Make = Callable[[str], torch.Tensor]  # from "q", "k" or "v" to (batch, tokens, heads, width)
Travelling = list[tuple[Any, Any]]  # keys and values: the tensors, or Exchanges by group of heads


def give_rotations(embedder: nn.Module) -> None:
    """Has a model's position embedder give what ``in_heads`` takes, once for all blocks."""
    embedder.register_forward_hook(_as_matrices)


def _as_matrices(_: nn.Module, args: Any, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = (table[:, ::2] for table in output)
    matrices = torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))
    return matrices, matrices.new_empty(0)  # FLUX.2 joins the text's and the picture's as pairs


def in_heads(attn: Any, states: torch.Tensor, norm: str, rotations: torch.Tensor) -> torch.Tensor:
    """``norm`` names a layer of ``attn``. Values have none, and are not rotated."""
    heads = states.unflatten(-1, (-1, attn.head_dim))
    if (layer := getattr(attn, norm, None)) is None:
        return heads
    return kernels.norm_and_rotate(heads, rotations[None, :, None], layer.weight, layer.eps)


def projected(attn: Any, kind: str, states: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    return in_heads(attn, getattr(attn, f"to_{kind}")(states), f"norm_{kind}", rotations)


class Processor:
    start_gathering: Callable[[torch.Tensor], Exchange] | None = None  # if the tokens are split

    def send(self, make: Make) -> Travelling:
        if not (start := self.start_gathering):
            return [(make("k"), make("v"))]
        first_values, *later_values = make("v").chunk(HEAD_GROUPS, dim=2)
        first = start(first_values)
        first_keys, *later_keys = make("k").chunk(HEAD_GROUPS, dim=2)
        travelling = [(start(first_keys), first)]
        for keys, values in zip(later_keys, later_values, strict=True):
            travelling.append((start(keys), start(values)))
        return travelling

    def attend(self, queries: torch.Tensor, travelling: Travelling) -> torch.Tensor:
        if not self.start_gathering:  # waiting for an Exchange would split a compiled block
            return dispatch_attention_fn(queries, *travelling[0]).flatten(2)
        groups = queries.chunk(HEAD_GROUPS, dim=2)
        attended = [
            dispatch_attention_fn(own, keys.result(), values.result())
            for own, (keys, values) in zip(groups, travelling, strict=True)
        ]
        return torch.cat(attended, dim=2).flatten(2)


class JointProcessor(Processor):
    """For the blocks with separate layers for text and picture, in FLUX.1 and FLUX.2."""

    def __call__(self, attn: Any, picture: Any, text: Any, mask: None, rotary: Any) -> Any:
        lengths = [text.shape[1], picture.shape[1]]
        text_rotations, rotations = rotary[0].split(lengths)

        def make(kind: str) -> torch.Tensor:
            of_text = getattr(attn, f"add_{kind}_proj")(text)
            of_text = in_heads(attn, of_text, f"norm_added_{kind}", text_rotations)
            return torch.cat([of_text, projected(attn, kind, picture, rotations)], dim=1)

        travelling = self.send(make)
        of_text, of_picture = self.attend(make("q"), travelling).split(lengths, dim=1)
        del travelling
        return attn.to_out[0](of_picture), attn.to_add_out(of_text)
