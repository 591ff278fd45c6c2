"""Tells whether a file is still the one that was read. Every cache of a model's files uses it."""

from os import stat_result
from typing import NamedTuple


class Version(NamedTuple):
    """A copy may keep the size and the modification time, but not the other two."""

    size_bytes: int
    modified_ns: int
    changed_ns: int
    inode: int


def version_of(status: stat_result) -> Version:
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
