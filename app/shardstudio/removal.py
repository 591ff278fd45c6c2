"""Removes what may be open for a download or a virus scan, which Windows refuses.

What stays is dated back. So use this where things are pruned by age, and the next pruning takes it.
"""

import contextlib
import os
import shutil
from pathlib import Path

_LONG_AGO = 10**9  # in 2001, since FAT has no dates before 1980


def remove_file(path: Path) -> None:
    try:
        path.unlink()
    except OSError:
        _backdate(path)


def remove_folder(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    _backdate(path)


def _backdate(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, (_LONG_AGO, _LONG_AGO))
