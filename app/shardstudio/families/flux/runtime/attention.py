"""The attention of FLUX.1's single blocks, where the tokens are split."""

from typing import Any

from torch import nn

from shardstudio.runtime.parallel.tokens import Processor, TokenSplit, attend, projected, rotated


class SingleProcessor(Processor):
    """Hooks start the exchange early, so that it runs under the MLP too."""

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
        return attend(rotated(projected(attn, "q", states), "q", rotary), travelling)

    def _note_rotary(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._rotary = kwargs["image_rotary_emb"]

    def _start(self, norm: nn.Module, args: Any, output: Any) -> None:
        self._travelling = self._send(
            lambda kind: rotated(projected(self._attn, kind, output[0]), kind, self._rotary)
        )

    def _forget(self, *_: Any) -> None:
        self._rotary = self._travelling = None
