"""Writes a file so that a kill or a power cut leaves the old one or the new one, whole."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".part"


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of ``path``."""
    with draft_in(path.parent, mode) as draft:
        yield draft
        commit(draft, path)


@contextlib.contextmanager
def draft_in(folder: Path, mode: int = 0o666) -> Iterator[Path]:
    """An empty file, for when the final name is not known yet. Unless committed, it is removed."""
    make_folder(folder)
    draft = folder / f".{uuid.uuid4().hex}{SUFFIX}"
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def free_name(path: Path) -> Path:
    """The path itself, or a like one if that is taken."""
    is_taken = os.path.lexists(path)
    return path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}") if is_taken else path


def is_draft(path: Path) -> bool:
    return bool(re.fullmatch(rf"\.[0-9a-f]{{32}}\{SUFFIX}", path.name))


def commit(draft: Path, path: Path) -> Path:
    """Its content and its new name are both on the disk when this returns."""
    _sync_file(draft)
    make_folder(path.parent)
    draft.replace(path)
    sync_folder(path.parent)
    return path


def sync(path: Path) -> None:
    """For a file that must outlast a power cut under the name that it has."""
    _sync_file(path)
    sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    # Windows cannot open a folder, and some network disks cannot sync one.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())
