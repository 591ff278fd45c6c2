"""A file's weights as a model sees them: a quantised one with its true shape and its scales."""

import re
import threading
from collections.abc import Mapping
from pathlib import Path

from cachetools import LRUCache, cached

from shardstudio.checkpoints.files.headers import Entry, read_entries
from shardstudio.checkpoints.files.unsupported import quantisation_refusal
from shardstudio.checkpoints.formats import FORMATS, INT8, PLAIN, Stored
from shardstudio.checkpoints.formats.header import MARKER, Header, Unsupported
from shardstudio.checkpoints.hub.sources import version_of
from shardstudio.errors import ModelError

# Scales of activations serve fp8 arithmetic, and the layers compute in 16 bits.
_UNUSED = (".scale_input", ".input_scale", MARKER)
_RECIPES = {name for format in FORMATS for name in format.recipes}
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
    if unknown := next((r.name for r in header.recipes if r.name not in _RECIPES), None):
        raise Unsupported(unknown)
    return {key: _detected(header, key) for key in header.weights}


def _detected(header: Header, key: str) -> Stored:
    weight = next(weight for format in FORMATS if (weight := format.detect(header, key)))
    if recipe := header.recipe(key):
        if recipe.group and weight.format != INT8:
            raise Unsupported(f"{recipe.name} with rotated values (convrot) that are not int8")
        # A converter may leave the recipe of a layer that it has not quantised.
        if weight.format != PLAIN and recipe.name not in weight.format.recipes:
            raise Unsupported(f"{recipe.name} in a layout that is not known, as in {key}")
    return weight
