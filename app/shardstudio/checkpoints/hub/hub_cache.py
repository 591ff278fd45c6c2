"""The Hub cache's snapshots of a repository. Other programs share them. It uses no network."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from shardstudio.families import FAMILIES
from shardstudio.requests.tasks import WEIGHT_SUFFIXES

_COMPONENTS = {name for f in FAMILIES for name in (*f.networks, *f.tokenizers, "scheduler")}
_LOADED_SUFFIXES = (*WEIGHT_SUFFIXES, ".bin", ".json", ".txt", ".model", ".jinja", ".py")
_HASH = re.compile(r"[0-9a-f]{40,64}")


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    sizes: Mapping[str, int]

    @property
    def commit(self) -> str:
        return self.folder.name

    @property
    def weights(self) -> list[str]:
        return [file for file in self.sizes if file.lower().endswith(WEIGHT_SUFFIXES)]

    @property
    def loaded_files(self) -> set[str]:
        """Those that a program may load: no model card, and no sample pictures."""
        return {file for file in self.sizes if file.lower().endswith(_LOADED_SUFFIXES)}

    @property
    def network_count(self) -> int:
        return len({PurePosixPath(file).parent for file in self.weights if self._needs(file)})

    def is_fuller_than(self, other: "Snapshot") -> bool:
        """Files that the other does well without do not count, or an upgrade would be undone."""
        if self.network_count > other.network_count:
            return True
        more = self.loaded_files - other.loaded_files
        return self.loaded_files > other.loaded_files and any(map(other.misses, more))

    def misses(self, absent: str) -> bool:
        if not self._needs(absent):
            return False
        if not absent.lower().endswith((*WEIGHT_SUFFIXES, ".bin")) and ".index." not in absent:
            return True
        folder = PurePosixPath(absent).parent
        beside = [file for file in self.weights if PurePosixPath(file).parent == folder]
        return not beside or _variant(absent) in map(_variant, beside)

    def _needs(self, file: str) -> bool:
        """A pipeline's repository may also hold single files, and networks for other programs."""
        return "model_index.json" not in self.sizes or file.partition("/")[0] in _COMPONENTS


def _variant(file: str) -> frozenset[str]:
    """What a file's name shares with those of its other shards and their index."""
    words = re.sub(r"-\d+-of-\d+", "", file).split(".")
    return frozenset(words) - {"index", "json"}


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def snapshots(repo: str) -> list[Snapshot]:
    """The one to use comes first: that of refs/main, unless another is fuller."""
    try:
        refs = _refs(repo)
        main = refs.get("main")
        folders = [
            folder
            for folder in (repo_folder(repo) / "snapshots").iterdir()
            # Another branch, or a pull request, may hold another model.
            if _HASH.fullmatch(folder.name)
            and (folder.name == main or folder.name not in refs.values())
        ]
        folders.sort(key=lambda folder: (folder.name != main, -folder.stat().st_mtime))
        found = [Snapshot(folder, sizes) for folder in folders if (sizes := _sizes(folder))]
    except (OSError, ValueError):
        return []
    for index in range(1, len(found)):
        if found[index].is_fuller_than(found[0]):
            found.insert(0, found.pop(index))
    return found


def is_cached(repo: str, files: Iterable[str]) -> bool:
    return any(held.sizes.keys() >= set(files) for held in snapshots(repo))


def name_main(repo: str, commit: str) -> None:
    """Lets other programs find our download offline. A ref that is there may be theirs.

    The Hub client would write the latest commit in its place, whose files may not be here.
    """
    ref = repo_folder(repo) / "refs" / "main"
    with contextlib.suppress(OSError):  # it is there, or the cache is read-only
        ref.parent.mkdir(exist_ok=True)
        with ref.open("x") as file:
            file.write(commit)


def has_blob(repo: str, blob: str | None) -> bool:
    return bool(blob and _HASH.fullmatch(blob) and (repo_folder(repo) / "blobs" / blob).is_file())


def _refs(repo: str) -> dict[str, str]:
    folder = repo_folder(repo) / "refs"
    return {
        ref.relative_to(folder).as_posix(): ref.read_text(errors="replace").strip()
        for ref in folder.rglob("*")
        if ref.is_file() and ref.suffix != ".tmp"
    }


def _sizes(folder: Path) -> dict[str, int]:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
