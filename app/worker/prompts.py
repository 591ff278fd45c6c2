"""Encodes prompts, and keeps the recent ones in host memory."""

import threading
from collections import OrderedDict
from typing import Any

import torch

from app.checkpoints import Stack
from app.events import Notice
from app.protocol import Draw
from app.worker.checks import Checks
from app.worker.pipelines import Recipe
from app.worker.service import Channel

_KEPT = 32  # a Flux prompt is 4 MB


class Prompts:
    def __init__(self, pipe: Any, stack: Stack, recipe: Recipe, checks: Checks) -> None:
        self._pipe, self._stack, self._recipe, self._checks = pipe, stack, recipe, checks
        self._kept: OrderedDict[object, dict[str, torch.Tensor]] = OrderedDict()
        self._lock = threading.Lock()  # tokenizers are not thread-safe

    def embeddings(self, task: Draw, loras: object, channel: Channel) -> dict[str, torch.Tensor]:
        """On the CPU. ``loras`` is part of the key, as they can change the text encoders."""
        texts, limit = self._recipe.texts(task), self._stack.text_tokens
        key = tuple(texts.items()), loras
        with self._lock:
            for name, text in texts.items():
                if (tokens := len(self._pipe.tokenizer_2(text or "").input_ids)) > limit:
                    channel.send(
                        Notice(
                            f"The {name.replace('_', ' ')} is cut short: it has {tokens} tokens "
                            f"and the model reads the first {limit}."
                        )
                    )
            if key not in self._kept:
                encoded = self._recipe.encode(self._pipe, self._stack, texts)
                for tensor in encoded.values():
                    self._checks.require_finite(tensor, "Text encoding")
                self._kept[key] = {name: tensor.cpu() for name, tensor in encoded.items()}
                if len(self._kept) > _KEPT:
                    self._kept.popitem(last=False)
            self._kept.move_to_end(key)
            return self._kept[key]
