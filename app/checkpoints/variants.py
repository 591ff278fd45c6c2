"""Which of a diffusers folder's weight files to load."""

from app.checkpoints.headers import read_shapes
from app.checkpoints.sources import Source, incomplete
from app.errors import ModelError


def weight_files(source: Source, folder: str, prefer_half: bool) -> tuple[str, ...]:
    variants = (".fp16", "", ".bf16") if prefer_half else ("", ".bf16", ".fp16")
    for variant in variants:
        for stem in (f"{folder}diffusion_pytorch_model", f"{folder}model"):
            if files := _variant_files(source, stem, variant):
                for file in files if source.folder else ():
                    read_shapes(source.path(file), source.name)
                return files
    if any(f.startswith(folder) and f.endswith((".bin", ".ckpt", ".pt")) for f in source.sizes):
        raise ModelError(
            f"{source.name} has no safetensors weights in /{folder}. Other formats can run "
            "code when opened, so they are not loaded; convert it, or get another release."
        )
    raise incomplete(source.name, f"/{folder} has no weights")


def _variant_files(source: Source, stem: str, variant: str) -> tuple[str, ...]:
    for index in (
        f"{stem}.safetensors.index{variant}.json",
        f"{stem}.safetensors{variant}.index.json",
    ):
        if index in source.sizes:
            folder = stem[: stem.rfind("/") + 1]
            shards = sorted(set(source.read_json(index).get("weight_map", {}).values()))
            files = tuple(folder + shard for shard in shards)
            if missing := [file for file in files if file not in source.sizes]:
                raise incomplete(source.name, f"{missing[0]} is missing")
            return files
    file = f"{stem}{variant}.safetensors"
    return (file,) if file in source.sizes else ()
