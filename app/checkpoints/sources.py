"""A folder or a Hub repository: what it holds, and its files as local paths."""

import contextlib
import errno
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from app.errors import ModelError, StudioError

_MARKERS = ("model_index.json", "config.json")
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Source:
    name: str  # a Hub id or a folder's name; never a path, as visitors see it in messages
    sizes: Mapping[str, int] = field(repr=False)
    folder: Path | None = None
    commit: str | None = None

    @property
    def is_single_file(self) -> bool:
        return self.folder is not None and list(self.sizes) == [self.name]

    def path(self, file: str, progress_class: Any = None) -> Path:
        """The file on this machine, downloaded if need be."""
        if file not in self.sizes:
            raise incomplete(self.name, f"{file} is missing")
        if self.folder:
            return self.folder / file
        with hub_errors_explained(self.name):
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, file, revision=self.commit, tqdm_class=progress_class
                )
            )

    def has_locally(self, file: str) -> bool:
        if self.folder:
            return True
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        return isinstance(cached, str)

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads(self.path(file).read_bytes())
        except (ValueError, OSError):
            content = None
        if not isinstance(content, dict):
            raise incomplete(self.name, f"{file} cannot be read as JSON")
        return content


def incomplete(name: str, fault: str) -> ModelError:
    return ModelError(
        f"{name} is incomplete or damaged: {fault}. Download or copy it again; "
        "a model from the Hub needs a connection for that."
    )


def local_path(reference: str) -> Path:
    """Unlike Path.expanduser, it leaves ~nobody as it is, to be reported as not found."""
    return Path(os.path.expanduser(reference))  # noqa: PTH111


def open_source(reference: str) -> Source:
    path = local_path(reference)
    with contextlib.suppress(OSError, ValueError):  # too long for a file name, or has a NUL
        if path.is_dir():
            return folder_source(path.resolve().name, path)
        if path.is_file():
            return Source(path.name, {path.name: path.stat().st_size}, path.absolute().parent)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", reference) or path.suffix == ".safetensors":
        raise ModelError(
            f"Model '{path.name or reference}' was not found. Give a catalog name, a Hub id "
            "such as owner/name, or the path of a folder or a .safetensors file."
        )
    try:
        return _hub_source(reference)
    except _Unreachable:
        for marker in _MARKERS:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(reference, marker), str):
                return folder_source(reference, Path(cached).parent)
        raise


def folder_source(name: str, folder: Path) -> Source:
    files = [file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file()]
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in sorted(files)}
    return Source(name, sizes, folder.absolute())


@functools.lru_cache(maxsize=64)
def _hub_source(repo: str) -> Source:
    with hub_errors_explained(repo):
        info = huggingface_hub.model_info(repo, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        # Fetching one file by branch records the commit, which lets the model open offline.
        if marker := next((name for name in _MARKERS if name in sizes), None):
            huggingface_hub.hf_hub_download(repo, marker)
    return Source(repo, sizes, commit=info.sha)


class _Unreachable(StudioError):
    pass


@contextlib.contextmanager
def hub_errors_explained(repo: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then set "
            "HF_TOKEN to a token of that account (or run `hf auth login`) and start again."
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise ModelError(
            f"{repo} was not found, on the Hub or as a folder. Check the spelling; a private "
            "model needs HF_TOKEN."
        ) from None
    except Exception as error:  # the HTTP and Xet clients each have errors of their own
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise StudioError(
                f"The disk filled up while downloading {repo}. Free some space, or point HF_HOME "
                "at a larger disk."
            ) from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise _Unreachable(
            f"{repo} could not be downloaded ({cause}). Check the connection and HF_TOKEN, "
            "then try again; finished files are kept."
        ) from error
