"""Encodes prompts, and keeps the recent ones in host memory."""

import hashlib
from typing import Any

import torch
from cachetools import LRUCache
from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.events import Notice, Tell
from shardstudio.requests.prepared import Prepared
from shardstudio.routing.containers import map_tensors, tensors_in
from shardstudio.runtime import devices
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.families import Tensors, runtime_of
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.units import MIB

_KEPT_BYTES = 128 * MIB  # a Flux prompt is 4 MiB, and one of klein 9B is 12


class Prompts:
    def __init__(self, stack: Stack, checks: Checks, peers: Peers | None) -> None:
        """With ``peers``, the first rank encodes for all."""
        self._stack, self._checks, self._peers = stack, checks, peers
        self._family = runtime_of(stack.family)
        self._kept: LRUCache[object, Tensors] = LRUCache(_KEPT_BYTES, getsizeof=_size_bytes)
        self._lock = devices.new_lock()  # tokenizers are not thread-safe

    def embeddings(
        self, pipe: Any, inputs: Prepared, prompt: str, loras: object, tell: Tell
    ) -> Tensors:
        """On the CPU. ``loras`` is part of the key, as they can change the text encoders."""
        texts, limit = self._family.texts(self._stack, inputs, prompt), self._stack.text_tokens
        seen = tuple(map(_digest, self._family.seen_pictures(inputs)))
        key = tuple(texts.items()), seen, inputs.clip_skip, loras
        with self._lock:
            for name, text in texts.items():
                tokens = self._family.token_count(pipe, text or "")
                if tokens and tokens > limit:
                    tell(
                        Notice(
                            f"The {name.replace('_', ' ')} is cut short: it has {tokens} tokens "
                            f"and the model reads the first {limit}."
                        )
                    )
            if key not in self._kept:
                self._kept[key] = self._encoded(pipe, texts, inputs)
            return self._kept[key]

    def _encoded(self, pipe: Any, texts: dict[str, str | None], inputs: Prepared) -> Tensors:
        on_host = {}
        if not (self._peers and self._peers.rank):
            encoded = self._family.encode(pipe, self._stack, texts, inputs)
            for tensor in tensors_in(encoded):
                self._checks.require_finite(tensor, "Text encoding")
            on_host = map_tensors(torch.Tensor.cpu, encoded)
        return self._peers.gather_objects(on_host)[0] if self._peers else on_host


def _digest(picture: Image.Image) -> object:
    return picture.size, hashlib.sha256(picture.tobytes()).digest()


def _size_bytes(embeddings: Tensors) -> int:
    """One that is larger than the cache is kept alone."""
    return min(_KEPT_BYTES, sum(tensor.nbytes for tensor in tensors_in(embeddings)))
