"""What a server keeps in --data-dir: jobs, their inputs, and the index of History.

docs/formats.md describes the files.
"""

import contextlib
import errno
import logging
import re
import shutil
import sqlite3
import tempfile
import threading
from pathlib import Path
from typing import Self

import filelock

from shardstudio import drafts
from shardstudio.errors import StudioError
from shardstudio.store.database import Database
from shardstudio.store.erasing import Eraser
from shardstudio.store.history import OWNER, History, Thumbnails
from shardstudio.store.inputs import Inputs
from shardstudio.store.jobs import Jobs, Result

__all__ = ["OWNER", "Store"]

FOLDER = ".store"
_log = logging.getLogger(__name__)
_PRUNE_SECONDS = 600
_DRAFT = re.compile(r"\.(\w+)-(\d+)\.part")


class Store:
    def __init__(self, data_dir: Path, lock: filelock.BaseFileLock | None = None) -> None:
        """Without the folder's ``lock``, jobs and inputs last only as long as this object."""
        data_dir = data_dir.absolute()
        self._lock, self.lasting = lock, lock is not None
        self.root = data_dir / FOLDER if lock else _temporary_folder()
        self._database = Database(self.root / "store.db" if lock else None)
        self.jobs = Jobs(self._database, self.root)
        self.inputs = Inputs(self.root / "inputs")
        self.thumbnails = Thumbnails(self.root / "thumbnails")
        self.history = History(
            self._database, data_dir, data_dir / FOLDER / "stars", self.thumbnails
        )
        self.eraser = Eraser(
            self._database,
            self.jobs,
            self.inputs,
            self.history,
            self.thumbnails,
            self.root / "deleted",
        )
        self.notices: list[str] = []  # for the owner
        self._naming, self._closed = threading.Lock(), threading.Event()
        if aside := self._database.set_aside:
            self.notices.append(
                f"The database was damaged, and is set aside as {FOLDER}/{aside.name} in "
                "--data-dir. History is read anew from the pictures, with its stars. Jobs that "
                "were waiting are lost, so ask for them again."
            )

    @classmethod
    def open(cls, data_dir: Path) -> Self:
        """The lasting store of a folder, or if that cannot be had, a temporary one."""
        lock = filelock.FileLock(data_dir / FOLDER / "lock", thread_local=False)
        try:
            drafts.make_folder(data_dir / FOLDER)
            with contextlib.ExitStack() as undo:
                lock.acquire(blocking=False)
                undo.callback(lock.release)
                store = cls(data_dir, lock)
                store._finish_saving()
                undo.pop_all()
                return store
        except filelock.Timeout:
            cause = "Another Shard Studio uses this --data-dir"
            remedy = "Give it a --data-dir of its own"
        except (OSError, sqlite3.Error, NotImplementedError) as error:
            cause = (
                f"The store in --data-dir cannot be opened ({getattr(error, 'strerror', error)})"
            )
            remedy = "Give it room, make it writable, and restart; the stored jobs then go on"
        store = cls(data_dir)
        store.notices.append(f"{cause}, so this server's jobs will not outlast it. {remedy}.")
        return store

    def space_error(self, what: str, error: OSError) -> StudioError:
        place = "--data-dir" if self.lasting else "the temporary folder"
        is_closed = isinstance(error, PermissionError) or error.errno == errno.EROFS
        remedy = "Make it writable" if is_closed else "Free some space there"
        if not self.lasting:
            remedy += ", or point TMPDIR elsewhere"
        return StudioError(f"{what} could not be copied to {place}: {error.strerror}. {remedy}.")

    def draft(self, job: str, picture: int, folder: Path) -> Path:
        return folder / f".{job}-{picture}.part"

    def publish(self, job: str, picture: int, seed: int | None, path: Path) -> Path:
        """Gives a finished draft its name, or a like one if that is taken.

        The row comes first. With it the picture counts as made, and a restart does the renaming.
        """
        draft = self.draft(job, picture, path.parent)
        drafts.sync(draft)
        with self._naming:
            path = drafts.free_name(path)
            self.jobs.add_result(job, Result(picture, path.name, seed))
            try:
                return drafts.commit(draft, path)
            except OSError:
                self.jobs.remove_result(job, picture)
                raise

    def keep_pruning(self, visitor_bytes: int) -> None:
        """Start it once the open jobs hold their inputs."""

        def prune() -> None:
            while True:
                try:
                    self.jobs.write_endings()
                    self.jobs.forget_old()
                    self.eraser.prune()
                    self.inputs.prune(OWNER, visitor_bytes)
                    self.thumbnails.prune()
                except (StudioError, OSError) as error:
                    _log.info("The store could not be pruned. %s", error)
                if self._closed.wait(_PRUNE_SECONDS):
                    return

        threading.Thread(target=prune, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.jobs.write_endings()
        self._database.close()
        if self._lock:
            self._lock.release()
        else:
            shutil.rmtree(self.root, ignore_errors=True)

    def _finish_saving(self) -> None:
        self.inputs.remove_drafts()
        for visitor in self.jobs.visitors():
            for draft in self.history.folder(visitor).glob(".*.part"):
                # Others may be those of a `generate` that writes to the same folder.
                if (match := _DRAFT.fullmatch(draft.name)) and self.jobs.find(match[1]):
                    names = {r.picture: r.name for r in self.jobs.results(match[1])}
                    if name := names.get(int(match[2])):
                        path = drafts.commit(draft, drafts.free_name(draft.with_name(name)))
                        self.history.add(visitor, path)
                    else:
                        draft.unlink()


def _temporary_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="shardstudio-store-"))
    except OSError as error:
        raise StudioError(
            f"The temporary folder cannot be written: {error.strerror}. Free some space there, or "
            "point TMPDIR elsewhere."
        ) from None
