"""Encodes prompts, and keeps the recent ones in host memory."""

from typing import Any

from cachetools import LRUCache

from shardstudio.checkpoints import Stack
from shardstudio.events import Notice, Tell
from shardstudio.requests.prepared import Prepared
from shardstudio.runtime import devices
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.families import Tensors, runtime_of
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.units import MIB

_KEPT_BYTES = 128 * MIB  # a Flux prompt is 4 MiB, and one of klein 9B is 12


class Prompts:
    def __init__(self, pipe: Any, stack: Stack, checks: Checks, peers: Peers | None) -> None:
        """With ``peers``, the first rank encodes for all."""
        self._pipe, self._stack, self._checks, self._peers = pipe, stack, checks, peers
        self._family = runtime_of(stack.family)
        self._kept: LRUCache[object, Tensors] = LRUCache(_KEPT_BYTES, getsizeof=_size_bytes)
        self._lock = devices.new_lock()  # tokenizers are not thread-safe

    def embeddings(self, inputs: Prepared, prompt: str, loras: object, tell: Tell) -> Tensors:
        """On the CPU. ``loras`` is part of the key, as they can change the text encoders."""
        texts = self._family.texts(self._stack, inputs, prompt)
        key, limit = (tuple(texts.items()), inputs.clip_skip, loras), self._stack.text_tokens
        with self._lock:
            for name, text in texts.items():
                tokens = self._family.token_count(self._pipe, text or "")
                if tokens and tokens > limit:
                    tell(
                        Notice(
                            f"The {name.replace('_', ' ')} is cut short: it has {tokens} tokens "
                            f"and the model reads the first {limit}."
                        )
                    )
            if key not in self._kept:
                self._kept[key] = self._encoded(texts, inputs.clip_skip)
            return self._kept[key]

    def _encoded(self, texts: dict[str, str | None], clip_skip: int) -> Tensors:
        on_host = {}
        if not (self._peers and self._peers.rank):
            encoded = self._family.encode(self._pipe, self._stack, texts, clip_skip)
            for name, tensor in encoded.items():
                self._checks.require_finite(tensor, "Text encoding")
                on_host[name] = tensor.cpu()
        return self._peers.gather_objects(on_host)[0] if self._peers else on_host


def _size_bytes(embeddings: Tensors) -> int:
    return sum(tensor.nbytes for tensor in embeddings.values())
