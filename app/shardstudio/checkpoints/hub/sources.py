"""A folder or a Hub repository: what it holds, its files as local paths, and their versions."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from shardstudio.checkpoints.hub import hub_cache, repos
from shardstudio.errors import BadInput, ModelError, StudioError
from shardstudio.requests.tasks import WEIGHT_SUFFIXES

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_MARKERS = ("model_index.json", "config.json")
_LOADED_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".txt", ".model", ".jinja")


class Version(NamedTuple):
    """Tells whether a file is still the one that was read, for every cache of a model's files.

    A copy may keep the size and the modification time, but not the other two.
    """

    size_bytes: int
    modified_ns: int
    changed_ns: int
    inode: int


def version_of(status: os.stat_result) -> Version:
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def fingerprint_of(file: Path) -> str:
    """From samples, as a whole checkpoint takes a minute to read."""
    try:
        size_bytes = file.stat().st_size
        digest = hashlib.sha256(str(size_bytes).encode())
        with file.open("rb") as opened:
            for index in range(_SAMPLES):
                opened.seek(size_bytes * index // _SAMPLES)
                digest.update(opened.read(_SAMPLE_BYTES))
    except OSError as error:
        raise BadInput(f"{file.name} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Source:
    name: str  # a Hub id or a folder's name; never a path, as visitors see it in messages
    sizes: Mapping[str, int] = field(repr=False)
    folder: Path | None = None
    commit: str | None = None
    # Of the user's own files that may be loaded. A commit's files never change.
    versions: Mapping[str, Version] = field(default_factory=dict, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Source) or (self.name, self.commit) != (other.name, other.commit):
            return False
        # A commit is the same whether the Hub or the cache lists it, so a loaded model stays.
        return bool(self.commit) or (self.folder, self.versions) == (other.folder, other.versions)

    def is_rewritten(self, file: str) -> bool:
        """Since it was listed. One that is deleted is not: a worker keeps what it has opened."""
        if not self.folder or file not in self.versions:
            return False
        try:
            return version_of((self.folder / file).stat()) != self.versions[file]
        except OSError:
            return False

    @property
    def is_single_file(self) -> bool:
        return self.folder is not None and list(self.sizes) == [self.name]

    def path(self, file: str, progress_class: Any = None) -> Path:
        """The file on this machine, downloaded if need be."""
        if file not in self.sizes:
            raise incomplete(self.name, f"{file} is missing")
        if self.folder:
            return self.folder / file
        with repos.errors_explained(self.name):
            # By commit: asked for a branch, the client moves refs/main before it has the files.
            path = huggingface_hub.hf_hub_download(
                self.name, file, revision=self.commit, tqdm_class=progress_class
            )
        return Path(path)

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
            return _local_source(path.name, path.absolute().parent, [path.name])
        if path.is_symlink():
            raise ModelError(f"{path.name} is a link to a file that is not there. Mend the link.")
    if not re.fullmatch(repos.REPO_PATTERN, reference) or path.suffix.lower() in WEIGHT_SUFFIXES:
        raise ModelError(
            f"Model '{path.name or reference}' was not found. Give a catalog name, a Hub id "
            "such as owner/name, or the path of a folder or a .safetensors or .gguf file."
        )
    return hub_source(reference, lambda files: files if set(_MARKERS) & set(files) else ())


def folder_source(name: str, folder: Path) -> Source:
    files = [file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file()]
    names = [file.relative_to(folder).as_posix() for file in sorted(files)]
    return _local_source(name, folder.absolute(), names)


def _local_source(name: str, folder: Path, files: Sequence[str]) -> Source:
    found = {file: version_of((folder / file).stat()) for file in files}
    sizes = {file: version.size_bytes for file, version in found.items()}
    versions = {file: v for file, v in found.items() if file.lower().endswith(_LOADED_SUFFIXES)}
    return Source(name, sizes, folder, versions=versions)


def local_versions(reference: str) -> tuple[Version, ...]:
    """Of the files in a model's folder. Empty for a catalog name or a Hub id."""
    path = local_path(reference)
    with contextlib.suppress(OSError, ValueError):
        if path.is_dir():
            return tuple(folder_source(path.name, path).versions.values())
    return ()


def cached_source(repo: str) -> Source | None:
    """What the Hub cache holds of a repository. It asks nothing of the network."""
    held = hub_cache.snapshots(repo)
    return _snapshot_source(repo, held[0]) if held else None


def hub_files(repo: str, files: Sequence[str]) -> Source:
    """Just these files, not yet downloaded. Once they are cached, it needs no network."""

    def wanted(present: Collection[str]) -> Collection[str]:
        return files if set(files) <= set(present) else ()

    cached = next((held for held in hub_cache.snapshots(repo) if wanted(held.sizes)), None)
    source = _snapshot_source(repo, cached) if cached else hub_source(repo, wanted)
    if missing := [file for file in files if file not in source.sizes]:
        raise ModelError(
            f"{repo} has no file {missing[0]}. Check its name at https://huggingface.co/{repo}."
        )
    return Source(repo, {file: source.sizes[file] for file in files}, commit=source.commit)


def hub_source(repo: str, wanted: Callable[[Collection[str]], Collection[str]]) -> Source:
    """A repository at the commit whose weights are cached, or else at its latest.

    ``wanted`` picks what the caller needs from a commit's files, or nothing if they will not do.
    """
    held = hub_cache.snapshots(repo)
    usable = next((snapshot for snapshot in held if wanted(snapshot.sizes)), None)
    pinned = next((snapshot for snapshot in (usable, *held) if snapshot and snapshot.weights), None)
    try:
        listing = _listing(repo, pinned, wanted)
    except (repos.Unreachable, ModelError) as error:
        # Cached weights outlive a repository that is withdrawn and a token that expires.
        if usable and (usable.weights or isinstance(error, repos.Unreachable)):
            return _snapshot_source(repo, usable)
        raise
    source = Source(repo, listing.sizes, commit=listing.commit)
    for file in wanted(listing.sizes):
        # Its content came with another commit, so the client only links it, and it is not missing.
        if hub_cache.has_blob(repo, listing.blobs[file]):
            with contextlib.suppress(StudioError):  # the cache may be read-only
                source.path(file)
    return source


def _listing(
    repo: str,
    pinned: hub_cache.Snapshot | None,
    wanted: Callable[[Collection[str]], Collection[str]],
) -> repos.Listing:
    if not pinned:
        return repos.listing(repo)
    try:
        listing = repos.listing(repo, pinned.commit)
    except repos.CommitGone:
        latest = repos.listing(repo)
        unchanged = all(hub_cache.has_blob(repo, latest.blobs.get(f)) for f in pinned.weights)
        if wanted(pinned.sizes) and not unchanged:
            raise
        return latest
    return listing if wanted(listing.sizes) else repos.listing(repo)


def _snapshot_source(repo: str, snapshot: hub_cache.Snapshot) -> Source:
    return Source(repo, snapshot.sizes, snapshot.folder, snapshot.commit)
