"""Encodes prompts, and keeps the recent ones in host memory."""

import threading
from typing import Any

from cachetools import LRUCache

from app.checkpoints import Stack
from app.events import Notice
from app.protocol import Draw
from app.units import MIB
from app.worker.checks import Checks
from app.worker.families import Tensors, half_of
from app.worker.service import Channel

_KEPT_BYTES = 128 * MIB  # a Flux prompt is 4 MiB, and one of klein 9B is 12


class Prompts:
    def __init__(self, pipe: Any, stack: Stack, checks: Checks) -> None:
        self._pipe, self._stack, self._checks = pipe, stack, checks
        self._family = half_of(stack.family)
        self._kept: LRUCache[object, Tensors] = LRUCache(_KEPT_BYTES, getsizeof=_size_bytes)
        self._lock = threading.Lock()  # tokenizers are not thread-safe

    def embeddings(self, task: Draw, loras: object, channel: Channel) -> Tensors:
        """On the CPU. ``loras`` is part of the key, as they can change the text encoders."""
        texts = self._family.texts(self._stack, task.inputs, task.prompt)
        key, limit = (tuple(texts.items()), loras), self._stack.text_tokens
        with self._lock:
            for name, text in texts.items():
                if (tokens := self._family.token_count(self._pipe, text or "")) > limit:
                    channel.send(
                        Notice(
                            f"The {name.replace('_', ' ')} is cut short: it has {tokens} tokens "
                            f"and the model reads the first {limit}."
                        )
                    )
            if key not in self._kept:
                encoded = self._family.encode(self._pipe, self._stack, texts)
                for tensor in encoded.values():
                    self._checks.require_finite(tensor, "Text encoding")
                self._kept[key] = {name: tensor.cpu() for name, tensor in encoded.items()}
            return self._kept[key]


def _size_bytes(embeddings: Tensors) -> int:
    return sum(tensor.nbytes for tensor in embeddings.values())
