"""Which of a diffusers folder's weight files to load."""

import itertools

from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.hub.sources import Source, incomplete
from shardstudio.errors import ModelError


def weight_files(source: Source, folder: str, prefer_half: bool) -> tuple[str, ...]:
    """The preferred variant, unless the cache has another that leaves less to download."""
    variants = (".fp16", "", ".bf16") if prefer_half else ("", ".bf16", ".fp16")
    stems = (f"{folder}diffusion_pytorch_model", f"{folder}model")
    options: list[tuple[str, ...]] = []
    faults: list[ModelError] = []
    for variant, stem in itertools.product(variants, stems):
        listed_in = _index_or_file(source, stem, variant)
        if not listed_in or (options and not source.has_locally(listed_in)):
            continue
        try:
            files = _shards(source, listed_in) if listed_in.endswith(".json") else (listed_in,)
        except ModelError as fault:
            if not (source.commit and source.folder):
                raise
            faults.append(fault)  # offline, a whole variant may lie beside a half-fetched one
            continue
        if files and not _missing_bytes(source, files):
            for file in files if source.folder else ():
                read_shapes(source.path(file), source.name)
            return files
        if files and (not options or any(map(source.has_locally, files))):
            options.append(files)
    if options:
        return min(options, key=lambda files: _missing_bytes(source, files))
    if faults:
        raise faults[0]
    if any(f.startswith(folder) and f.endswith((".bin", ".ckpt", ".pt")) for f in source.sizes):
        raise ModelError(
            f"{source.name} has no safetensors weights in /{folder}. Other formats can run "
            "code when opened, so they are not loaded; convert it, or get another release."
        )
    raise incomplete(source.name, f"/{folder} has no weights")


def _index_or_file(source: Source, stem: str, variant: str) -> str | None:
    names = (
        f"{stem}.safetensors.index{variant}.json",
        f"{stem}.safetensors{variant}.index.json",
        f"{stem}{variant}.safetensors",
    )
    return next((name for name in names if name in source.sizes), None)


def _shards(source: Source, index: str) -> tuple[str, ...]:
    folder = index[: index.rfind("/") + 1]
    shards = sorted(set(source.read_json(index).get("weight_map", {}).values()))
    files = tuple(folder + shard for shard in shards)
    if missing := [file for file in files if file not in source.sizes]:
        raise incomplete(source.name, f"{missing[0]} is missing")
    return files


def _missing_bytes(source: Source, files: tuple[str, ...]) -> int:
    return sum(source.sizes[file] for file in files if not source.has_locally(file))
