"""Finds the small transformers models that helpers run, for control maps and for selecting."""

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files.kinds import accepted_kind
from shardstudio.checkpoints.hub.hub_cache import is_cached
from shardstudio.checkpoints.hub.sources import Source, open_source
from shardstudio.errors import ModelError

CONFIG, PROCESSOR, WEIGHTS = FILES = "config.json", "preprocessor_config.json", "model.safetensors"
# By the catalog's kind.
TITLES = {
    "depth": "Depth Anything",
    "person": "DETR",
    "pose": "ViTPose",
    "select": "Segment Anything",
}
_MODEL_TYPES = {"depth": "depth_anything", "person": "detr", "pose": "vitpose", "select": "sam"}
_CATALOG_BYTES = {"depth": 99_000_000, "person": 167_000_000, "pose": 344_000_000}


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


def missing_bytes(reference: str, kind: str) -> int:
    """Raises ModelError if it is no model of this kind. The catalog's needs no connection."""
    if entry := catalog.find(reference):
        accepted_kind(entry.name, [entry.kind], [kind])
        return 0 if is_cached(entry.repo, FILES) else _CATALOG_BYTES[kind]
    source = checked_source(reference, kind)
    return sum(source.sizes[file] for file in FILES if not source.has_locally(file))
