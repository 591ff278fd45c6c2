"""LoRAs that are named by a Hub id: ``owner/name``, or ``owner/name/folder/file.safetensors``."""

import functools
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import SafetensorsParsingError

from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.hub import repos
from shardstudio.checkpoints.hub.download import download, missing_files
from shardstudio.checkpoints.hub.sources import Source, hub_source
from shardstudio.checkpoints.stack import Part
from shardstudio.errors import ModelError

_SUFFIXES = (".safetensors", ".sft")
_OTHER_SUFFIXES = (".gguf", ".ckpt", ".pt", ".pth", ".bin")
_USUAL_FILES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")
_PEFT_CONFIG = "adapter_config.json"
_LISTED_FILES = 5


def is_hub_id(reference: str) -> bool:
    """What may be a local path is one, so that a misspelt file is not looked for on the Hub."""
    repo, file = _split(reference)
    if not re.fullmatch(repos.REPO_PATTERN, repo):
        return False
    if reference == repo:
        well_formed = not repo.lower().endswith((*_SUFFIXES, *_OTHER_SUFFIXES))
    else:
        well_formed = file.lower().endswith(_SUFFIXES) and not {"", ".", ".."} & {*file.split("/")}
    # Unlike Path.is_dir, it takes a name that is too long for a file.
    return well_formed and not os.path.isdir(repo.partition("/")[0])  # noqa: PTH112


@functools.lru_cache(maxsize=64)
def lora_shapes(reference: str) -> dict[str, tuple[int, ...]]:
    """Only the header is fetched, so that a wrong file is refused before its download."""
    source, file = _located(reference)
    if source.has_locally(file):
        return read_shapes(source.path(file), source.name)
    with repos.errors_explained(source.name):
        try:
            tensors = huggingface_hub.parse_safetensors_file_metadata(
                source.name, file, revision=source.commit, timeout=repos.TIMEOUT_SECONDS
            ).tensors
        except SafetensorsParsingError:
            tensors = {}
    if not tensors:
        raise ModelError(
            f"{file} in {source.name} has no readable safetensors header. Choose another file."
        )
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


def missing_bytes(reference: str) -> int:
    return sum(source.sizes[file] for source, file in missing_files([lora_part(reference)]))


def fetched(reference: str) -> Path:
    """The LoRA's file, with PEFT's configuration beside it if the repository has one."""
    download([lora_part(reference)], lambda *_: None)
    source, file = _located(reference)
    return source.path(file)


def lora_part(reference: str) -> Part:
    """Its files, for a download that reports progress and can be cancelled."""
    source, _ = _located(reference)
    return Part("", source=source, files=tuple(source.sizes))


def _split(reference: str) -> tuple[str, str]:
    segments = reference.split("/")
    return "/".join(segments[:2]), "/".join(segments[2:])


@functools.lru_cache(maxsize=64)
def _located(reference: str) -> tuple[Source, str]:
    """The LoRA's files, and which of them has the weights."""
    repo, named = _split(reference)
    source = hub_source(repo, lambda present: _files(present, named))
    if not (files := _files(source.sizes, named)):
        raise _no_single_file(repo, named, _candidates(source.sizes))
    sizes = {file: source.sizes[file] for file in files}
    return Source(repo, sizes, commit=source.commit), files[0]


def _candidates(present: Collection[str]) -> list[str]:
    return sorted(file for file in present if file.lower().endswith(_SUFFIXES))


def _files(present: Collection[str], named: str) -> list[str]:
    """The weights and then their configuration, or nothing if it is not clear which are meant."""
    candidates = _candidates(present)
    sole = candidates if len(candidates) == 1 else []
    meant = [named] if named else [*_USUAL_FILES, *sole]
    if not (file := next((file for file in meant if file in candidates), None)):
        return []
    config = PurePosixPath(file).with_name(_PEFT_CONFIG).as_posix()
    return [file, config] if config in present else [file]


def _no_single_file(repo: str, named: str, candidates: list[str]) -> ModelError:
    if not candidates:
        return ModelError(
            f"{repo} has no .safetensors file. Other formats can run code when opened, so they "
            "are not loaded; convert it, or get its safetensors release."
        )
    listed = ", ".join(candidates[:_LISTED_FILES])
    if len(candidates) > _LISTED_FILES:
        listed += f" and {len(candidates) - _LISTED_FILES} more"
    fault = f"has no file {named}; it has" if named else "has several files:"
    return ModelError(f"{repo} {fault} {listed}. Name one, as in {repo}/{candidates[0]}.")
