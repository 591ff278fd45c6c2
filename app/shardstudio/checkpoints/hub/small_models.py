"""Finds the small transformers models that helpers run: those for depth maps and for selecting."""

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files.kinds import accepted_kind
from shardstudio.checkpoints.hub.hub_cache import is_cached
from shardstudio.checkpoints.hub.sources import Source, open_source
from shardstudio.errors import ModelError

CONFIG, PROCESSOR, WEIGHTS = FILES = "config.json", "preprocessor_config.json", "model.safetensors"
TITLES = {"depth": "Depth Anything", "select": "Segment Anything"}  # by the catalog's kind
_MODEL_TYPES = {"depth": "depth_anything", "select": "sam"}
_CATALOG_DEPTH_BYTES = 99_000_000


def checked_source(reference: str, kind: str) -> Source:
    """Raises ModelError if it is no model of this kind."""
    entry = catalog.find(reference)
    source = open_source(entry.repo if entry else reference)
    is_whole = source.sizes.keys() >= set(FILES)
    if not is_whole or source.read_json(CONFIG).get("model_type") != _MODEL_TYPES[kind]:
        raise ModelError(
            f"{source.name} is not a {TITLES[kind]} model in transformers format, with safetensors "
            f"weights. Try --{kind}-model {catalog.default(kind).name}."
        )
    return source


def missing_depth_bytes(reference: str) -> int:
    """Raises ModelError if it is no depth model. The catalog's needs no connection."""
    if entry := catalog.find(reference):
        accepted_kind(entry.name, [entry.kind], ["depth"])
        return 0 if is_cached(entry.repo, FILES) else _CATALOG_DEPTH_BYTES
    source = checked_source(reference, "depth")
    return sum(source.sizes[file] for file in FILES if not source.has_locally(file))
