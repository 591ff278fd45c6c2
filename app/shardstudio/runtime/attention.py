"""Attention with a fused norm and rotation, for one card or for a rank's share of the tokens.

Between ranks, the order of the work hides the exchange. Keys and values travel in groups of heads,
and each group is attended to while the next one travels. The first values need no norm, so they
leave while the keys are made, and the queries are made last.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import nn

from shardstudio.planning.cost.step import HEAD_GROUPS
from shardstudio.routing.containers import map_tensors
from shardstudio.runtime import kernels
from shardstudio.runtime.parallel.peers import Exchange

Make = Callable[[str], torch.Tensor]  # from "q", "k" or "v" to (batch, tokens, heads, width)
Travelling = list[tuple[Any, Any]]  # keys and values: the tensors, or Exchanges by group of heads
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Split(Protocol):
    """Of the tokens, between ranks."""

    @property
    def first_token(self) -> int: ...

    def start_gathering(self, own: torch.Tensor) -> Exchange: ...


def rotations_of(cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """What ``in_heads`` takes: a 2 x 2 matrix for each token and pair of columns."""
    return torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))


def give_rotations(embedder: nn.Module) -> None:
    """For a model's position embedder that gives each cosine and sine twice."""
    embedder.register_forward_hook(_as_matrices)


def _as_matrices(_: nn.Module, args: Any, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    matrices = rotations_of(*(table[:, ::2] for table in output))
    return matrices, matrices.new_empty(0)  # FLUX.2 joins the text's and the picture's as pairs


def give_rotations_from_host(embedder: Any) -> None:
    """For Qwen's, which would keep complex tables on a card for every size that they have seen."""
    stock, host = embedder.forward, torch.device("cpu")

    def forward(*args: Any, device: torch.device, **kwargs: Any) -> Any:
        def sent(table: torch.Tensor) -> torch.Tensor:
            return rotations_of(*torch.view_as_real(table).to(device).unbind(-1))

        return map_tensors(sent, stock(*map_tensors(torch.Tensor.cpu, args), device=host, **kwargs))

    embedder.forward = forward


def in_heads(attn: Any, states: torch.Tensor, norm: str, rotations: torch.Tensor) -> torch.Tensor:
    """``norm`` names a layer of ``attn``. Values have none, and are not rotated."""
    heads = states.unflatten(-1, (-1, 2 * rotations.shape[1]))
    if (layer := getattr(attn, norm, None)) is None:
        return heads
    gain = layer.gain(heads.dtype) if hasattr(layer, "gain") else layer.weight
    return kernels.norm_and_rotate(heads, rotations[None, :, None], gain, layer.eps)


def projected(attn: Any, kind: str, states: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    return in_heads(attn, getattr(attn, f"to_{kind}")(states), f"norm_{kind}", rotations)


def _attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    # Several queries' heads may share one of keys. Not every kernel can do that by itself.
    if (repeats := queries.shape[2] // keys.shape[2]) > 1:
        keys, values = (each.repeat_interleave(repeats, dim=2) for each in (keys, values))
    return dispatch_attention_fn(queries, keys, values)


class Processor:
    """It takes no mask: a model that has padding must drop it first."""

    split: Split | None = None

    def send(self, make: Make) -> Travelling:
        if not self.split:
            return [(make("k"), make("v"))]
        start = self.split.start_gathering
        first_values, *later_values = make("v").chunk(HEAD_GROUPS, dim=2)
        first = start(first_values)
        first_keys, *later_keys = make("k").chunk(HEAD_GROUPS, dim=2)
        travelling = [(start(first_keys), first)]
        for keys, values in zip(later_keys, later_values, strict=True):
            travelling.append((start(keys), start(values)))
        return travelling

    def attend(
        self, queries: torch.Tensor, travelling: Travelling, attention: Attention = _attention
    ) -> torch.Tensor:
        """``attention`` is called for each group of heads in turn."""
        if not self.split:  # waiting for an Exchange would split a compiled block
            return attention(queries, *travelling[0]).flatten(2)
        heads = [keys.whole.shape[2] for keys, _ in travelling]
        groups = queries.split([count * queries.shape[2] // sum(heads) for count in heads], dim=2)
        attended = [
            attention(own, keys.result(), values.result())
            for own, (keys, values) in zip(groups, travelling, strict=True)
        ]
        return torch.cat(attended, dim=2).flatten(2)


class JointProcessor(Processor):
    """For the blocks with separate layers for text and picture."""

    def __call__(self, attn: Any, picture: Any, text: Any, mask: None, rotary: Any) -> Any:
        return self.joint(attn, picture, text, *rotary[0].split([text.shape[1], picture.shape[1]]))

    def joint(self, attn: Any, picture: Any, text: Any, text_rotations: Any, rotations: Any) -> Any:
        lengths = [text.shape[1], picture.shape[1]]

        def make(kind: str) -> torch.Tensor:
            of_text = getattr(attn, f"add_{kind}_proj")(text)
            of_text = in_heads(attn, of_text, f"norm_added_{kind}", text_rotations)
            return torch.cat([of_text, projected(attn, kind, picture, rotations)], dim=1)

        travelling = self.send(make)
        of_text, of_picture = self.attend(make("q"), travelling).split(lengths, dim=1)
        del travelling
        return attn.to_out[0](of_picture), attn.to_add_out(of_text)
