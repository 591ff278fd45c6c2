"""A file's weights as a model sees them: a quantised one with its true shape and its scales."""

import re
import threading
from collections.abc import Mapping
from pathlib import Path

from cachetools import LRUCache, cached

from shardstudio.checkpoints.files.headers import Entry, read_entries, read_metadata
from shardstudio.checkpoints.files.unsupported import quantisation_refusal
from shardstudio.checkpoints.formats import FORMATS, PLAIN, Header, Stored, Unsupported
from shardstudio.checkpoints.hub.sources import version_of
from shardstudio.errors import ModelError

# Scales of activations serve fp8 arithmetic, and the layers compute in 16 bits.
_UNUSED = (".scale_input", ".input_scale", ".comfy_quant")
_OTHER_SCHEMES = {
    ".weight_scale_inv": "fp8 with a scale for each block",
    ".qweight": "SVDQuant (Nunchaku), AWQ or GPTQ",
    ".SCB": "bitsandbytes int8",
    "._data": "quanto",
}
# What torch.compile, distributed training and checkpointing add to the names of a saved model.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module)\.")


def read_stored(path: Path, owner: str | None = None) -> Mapping[str, Stored]:
    try:
        found = path.stat()
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}.") from None
    return _read(path, owner, version_of(found))


@cached(LRUCache(32), key=lambda path, _, version: (path, version), lock=threading.Lock())
def _read(path: Path, owner: str | None, version: object) -> Mapping[str, Stored]:
    entries = {_WRAPPERS.sub("", key): entry for key, entry in read_entries(path, owner).items()}
    try:
        return _weights(path, entries)
    except Unsupported as scheme:
        shapes = {key: entry.shape for key, entry in entries.items()}
        raise quantisation_refusal(path.name, shapes, str(scheme)) from None


def _weights(path: Path, entries: Mapping[str, Entry]) -> dict[str, Stored]:
    for suffix, scheme in _OTHER_SCHEMES.items():
        if any(key.endswith(suffix) for key in entries):
            raise Unsupported(scheme)
    companions = (*_UNUSED, *(suffix for format in FORMATS for suffix in format.companions))
    header = Header(path, entries, [key for key in entries if not key.endswith(companions)])
    stored = {key: _detected(header, key) for key in header.weights}
    formats = dict.fromkeys(weight.format for weight in stored.values() if weight.format != PLAIN)
    if not formats:
        return stored
    # ComfyUI's files say how each layer is kept. Values that are kept otherwise draw noise.
    own = (entry for key, entry in entries.items() if key.endswith(".comfy_quant"))
    markers = read_metadata(path).get("_quantization_metadata", "")
    markers += b"".join(map(header.json_bytes, own)).decode(errors="replace")
    for format in formats:
        format.check_markers(header, markers)
    return stored


def _detected(header: Header, key: str) -> Stored:
    return next(weight for format in FORMATS if (weight := format.detect(header, key)))
