"""Jobs' own copies of their input pictures: by visitor, then by the digest of their bytes."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardstudio import drafts
from shardstudio.checkpoints.hub.sources import Version, version_of
from shardstudio.imaging.io.reading import read_picture
from shardstudio.removal import remove_folder
from shardstudio.requests.options import PictureSource
from shardstudio.units import GIB

KEPT_DAYS = 30  # after the last job that used it
KEPT_BYTES = 10 * GIB
_DIGITS = 32


class _Entry(NamedTuple):
    used: float
    size_bytes: int
    folder: Path


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def _is_whole(copy: Path) -> bool:
    """A power cut or a bad disk may have emptied it, or changed it."""
    try:
        found = copy.stat()
        return _digest_of_version(copy, version_of(found)) == copy.parent.name
    except OSError:
        return False


@functools.lru_cache(maxsize=2**13)
def _digest_of_version(path: Path, version: Version) -> str:
    return digest_of(path)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not drafts.is_draft(path))


def _copy(file: Path, target: Path) -> None:
    with drafts.replacing(target) as draft:
        shutil.copyfile(file, draft)


def _link_or_copy(file: Path, target: Path) -> None:
    drafts.make_folder(target.parent)
    try:
        target.hardlink_to(file)
        drafts.sync_folder(target.parent)
    except OSError:  # it is there already, or the disk has no hard links
        if not _is_whole(target):
            _copy(file, target)


class Inputs:
    """A copy keeps its file's name, for messages and results."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._held: Counter[Path] = Counter()  # folders that open jobs need
        self._lock = threading.Lock()

    def take(self, visitor: str, source: PictureSource) -> Path:
        """The copy, which is held until it is released. Raises OSError."""
        with drafts.draft_in(self._root) as draft:
            if isinstance(source, Path):
                shutil.copyfile(source, draft)
            else:
                read_picture(source).image().save(draft, "PNG", compress_level=1)
            name = source.name if isinstance(source, Path) else "picture.png"
            copy = self._root / visitor / digest_of(draft) / name
            self.hold([copy])  # first, so that nothing removes its folder meanwhile
            try:
                if not _is_whole(copy):
                    drafts.commit(draft, copy)
                for other in _files_in(copy.parent):  # open jobs may have it under other names
                    if not _is_whole(other):
                        _copy(copy, other)
            except BaseException:
                self.release([copy])
                raise
            return copy

    def hold(self, copies: Iterable[Path]) -> None:
        with self._lock:
            self._held.update(copy.parent for copy in copies)

    def release(self, copies: Iterable[Path]) -> None:
        folders = Counter(copy.parent for copy in copies)
        with self._lock:
            self._held -= folders
            for folder in folders:
                with contextlib.suppress(OSError):
                    os.utime(folder)

    def touch(self, copy: Path) -> None:
        """It counts as just used."""
        with contextlib.suppress(OSError):
            os.utime(copy.parent)

    def find(self, visitor: str, digest: object, name: str = "") -> Path | None:
        """Only among a visitor's own, as a PNG that names an input may have been passed on.

        One content may be stored under several names, of which ``name`` is preferred.
        """
        copies = sorted(self.copies(visitor, digest), key=lambda copy: copy.name != name)
        return next(filter(_is_whole, copies), None)

    def copies(self, visitor: str, digest: object) -> list[Path]:
        """Whole or not."""
        if not (isinstance(digest, str) and re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", digest)):
            return []
        return _files_in(self._root / visitor / digest)

    def is_held(self, visitor: str, digest: str) -> bool:
        with self._lock:
            return bool(self._held[self._root / visitor / digest])

    def remove(self, visitor: str, digest: str) -> None:
        """Unless a job holds it."""
        folder = self._root / visitor / digest
        with self._lock:
            if not self._held[folder]:
                remove_folder(folder)

    def share(self, visitor: str, other: str) -> None:
        """Lets ``other`` find all that this visitor has stored so far. Raises OSError."""
        for file in list((self._root / visitor).glob("*/*")):
            link = self._root / other / file.parent.name / file.name
            with self._lock, contextlib.suppress(FileNotFoundError):  # it has just been pruned
                _link_or_copy(file, link)

    def remove_drafts(self) -> None:
        """Only before any job is accepted."""
        for draft in self._root.glob(f"*{drafts.SUFFIX}"):
            draft.unlink()

    def prune(self, owner: str, visitor_bytes: int) -> None:
        """Removes what is old, and then the least recently used of what is too much."""
        total, by_visitor = 0, Counter[str]()
        for used, size_bytes, folder in sorted(self._entries(), reverse=True):
            visitor = folder.parent.name
            is_over = visitor != owner and by_visitor[visitor] + size_bytes > visitor_bytes
            is_over |= total + size_bytes > KEPT_BYTES
            with self._lock:
                if self._held[folder]:
                    continue
                if is_over or time.time() - used > KEPT_DAYS * 86400:
                    remove_folder(folder)
                    continue
            total += size_bytes
            by_visitor[visitor] += size_bytes

    def _entries(self) -> Iterator[_Entry]:
        for folder in self._root.glob("*/*"):
            with contextlib.suppress(OSError):
                size_bytes = sum(file.stat().st_size for file in folder.iterdir())
                yield _Entry(folder.stat().st_mtime, size_bytes, folder)
