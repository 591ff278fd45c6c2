"""Removes the part files that our own interrupted downloads leave in the shared Hub cache.

Their names do not say whose they are. So a download notes its file in our own cache folder, and
holds a lock beside the note for as long as its process lives.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import psutil

from shardstudio.settings import cache_dir


@contextlib.contextmanager
def noting() -> Iterator[Callable[[], None]]:
    """Gives a function to call once the Hub client has opened its part file."""
    note = _notes() / f"{uuid.uuid4().hex}.txt"
    with contextlib.ExitStack() as stack:

        def note_open_files() -> None:
            with contextlib.suppress(OSError):  # a download must not need our cache folder
                opened = (file.path for file in psutil.Process().open_files())
                parts = [path for path in opened if path.endswith(".incomplete")]
                if not note.exists():
                    note.parent.mkdir(parents=True, exist_ok=True)
                    stack.callback(_forget, note)
                    stack.enter_context(_lock_of(note))
                note.write_text("\n".join(parts), encoding="utf-8")

        yield note_open_files


def remove_abandoned() -> None:
    """The Hub client never continues a part file, so nothing is lost."""
    for note in _notes().glob("*.txt"):
        with contextlib.suppress(OSError):  # filelock.Timeout is one: the download goes on
            with _lock_of(note).acquire(blocking=False):
                for part in note.read_text(encoding="utf-8").splitlines():
                    Path(part).unlink(missing_ok=True)
            _forget(note)


def _notes() -> Path:
    return cache_dir() / "downloads"


def _lock_of(note: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(note.with_suffix(".lock"))


def _forget(note: Path) -> None:
    note.unlink(missing_ok=True)
    note.with_suffix(".lock").unlink(missing_ok=True)
