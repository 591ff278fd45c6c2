"""Tells whether a file is still the one that was read. Every cache of a model's files uses it."""

import hashlib
from os import stat_result
from pathlib import Path
from typing import NamedTuple

from shardstudio.errors import BadInput

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class Version(NamedTuple):
    """A copy may keep the size and the modification time, but not the other two."""

    size_bytes: int
    modified_ns: int
    changed_ns: int
    inode: int


def version_of(status: stat_result) -> Version:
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
