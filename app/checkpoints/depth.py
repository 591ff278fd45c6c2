"""Whether a depth model exists, and what it would take to download it."""

from app import catalog
from app.checkpoints.hub_cache import is_cached
from app.checkpoints.kinds import accepted_kind
from app.checkpoints.sources import open_source
from app.errors import ModelError

_FILES = "config.json", "preprocessor_config.json", "model.safetensors"
_CATALOG_BYTES = 99_000_000


def missing_bytes(reference: str) -> int:
    """Raises ModelError if it is no depth model. The catalog's needs no connection."""
    if entry := catalog.find(reference):
        accepted_kind(entry.name, [entry.kind], ["depth"])
        return 0 if is_cached(entry.repo, _FILES) else _CATALOG_BYTES
    source = open_source(reference)
    is_whole = source.sizes.keys() >= set(_FILES)
    if not is_whole or source.read_json("config.json").get("model_type") != "depth_anything":
        raise ModelError(
            f"{source.name} is not a Depth Anything model in transformers format, with safetensors "
            f"weights. Try --depth-model {catalog.default('depth').name}."
        )
    return sum(source.sizes[file] for file in _FILES if not source.has_locally(file))
