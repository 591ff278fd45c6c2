"""History: each visitor's folder of PNGs, and an index that follows it."""

import contextlib
import hashlib
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from shardstudio import drafts
from shardstudio.errors import BadInput, StudioError
from shardstudio.removal import remove_file
from shardstudio.store import indexing
from shardstudio.store.database import Database

OWNER = "owner"
Key = tuple[float, str]  # a picture's place in the order: its time and its name
_log = logging.getLogger(__name__)
_LEAST_SECONDS, _MOST_SECONDS = 2, 30  # between two readings of a folder that is looked at
_MOST_SHARE = 0.05  # of the time, spent reading it
_CHUNK = 200
_MOST_WORDS = 12
_COLUMNS = "name, made, modified, starred, task, model, prompt"
_KEPT_DAYS = 30


@dataclass(frozen=True)
class Query:
    text: str = ""  # every word of it must be in the prompt or the file's name
    task: str = ""
    model: str = ""
    starred: bool = False


class Listed(NamedTuple):
    name: str
    made: float
    modified: int
    starred: bool
    task: str | None
    model: str | None
    prompt: str

    @property
    def key(self) -> Key:
        return self.made, self.name


class Page(NamedTuple):
    pictures: list[Listed]
    newer: int  # how many matches come before it
    total: int  # of the matches


@dataclass
class _Reading:
    began: float
    folder_modified: int | None
    is_first: bool
    least_pause: float = _LEAST_SECONDS  # longer for a large folder
    done: threading.Event = field(default_factory=threading.Event)


class Thumbnails:
    """On the disk. They can always be made again."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, picture: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            return self._path(picture).read_bytes()
        return None

    def keep(self, picture: Path, data: bytes) -> None:
        with contextlib.suppress(OSError), drafts.replacing(self._path(picture)) as draft:
            draft.write_bytes(data)

    def remove(self, picture: Path) -> None:
        """Before the picture itself."""
        with contextlib.suppress(OSError):
            remove_file(self._path(picture))

    def prune(self) -> None:
        for path in self._root.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _KEPT_DAYS * 86400:
                    path.unlink()

    def _path(self, picture: Path) -> Path:
        found = picture.stat()
        identity = os.fsencode(f"{picture} {found.st_size} {found.st_mtime_ns}")
        return self._root / f"{hashlib.sha256(identity).hexdigest()[:32]}.webp"


class History:
    def __init__(
        self, database: Database, data_dir: Path, stars: Path, thumbnails: Thumbnails
    ) -> None:
        self._database, self._data_dir = database, data_dir
        self._stars, self._thumbnails = stars, thumbnails
        self._readings: LRUCache[str, _Reading] = LRUCache(10_000)
        self._lock = threading.Lock()
        self.visitors_folder = data_dir / "visitors"
        self.version = 0  # grows whenever anyone's index changes
        self.removed: Counter[str] = Counter()  # by visitor, how many pictures have gone

    def folder(self, visitor: str) -> Path:
        return self._data_dir if visitor == OWNER else self.visitors_folder / visitor

    def path(self, visitor: str, name: object) -> Path:
        """A name from a page is only looked up in the index."""
        if not self.find(visitor, name) or not (path := self.folder(visitor) / str(name)).is_file():
            raise BadInput("That picture is no longer in History.")
        return path

    def find(self, visitor: str, name: object) -> Listed | None:
        sql = f"SELECT {_COLUMNS} FROM pictures WHERE visitor = ? AND name = ?"
        rows = self._database.run(sql, visitor, str(name).encode(errors="replace").decode())
        return Listed(*rows[0]) if rows else None

    def page(self, visitor: str, query: Query, start: Key | None, count: int) -> Page:
        """Newest first, from ``start``, so that new pictures do not shift a later page."""
        where, values = _condition(visitor, query)
        start = start or (float("inf"), "")
        counting = f"SELECT total((made, name) > (?, ?)), count(*) FROM pictures WHERE {where}"
        [(newer, total)] = self._database.run(counting, *start, *values)
        rows = self._database.run(
            f"SELECT {_COLUMNS} FROM pictures WHERE {where} AND (made, name) <= (?, ?) "
            "ORDER BY made DESC, name DESC LIMIT ?",
            *(*values, *start, count),
        )
        return Page([Listed(*row) for row in rows], int(newer), total)

    def newer_start(self, visitor: str, query: Query, start: Key, count: int) -> Key | None:
        """Where the page before begins. None is the newest."""
        where, values = _condition(visitor, query)
        rows = self._database.run(
            f"SELECT made, name FROM pictures WHERE {where} AND (made, name) > (?, ?) "
            "ORDER BY made, name LIMIT ?",
            *(*values, *start, count + 1),
        )
        return tuple(rows[count - 1]) if len(rows) > count else None

    def models(self, visitor: str) -> list[str]:
        sql = "SELECT DISTINCT model FROM pictures WHERE visitor = ? AND model NOT NULL ORDER BY 1"
        return [row[0] for row in self._database.run(sql, visitor)]

    def add(self, visitor: str, path: Path) -> None:
        """A new result. If this fails, the next reading of the folder finds it."""
        with contextlib.suppress(StudioError, OSError):
            (self._stars / visitor / path.name).unlink(missing_ok=True)  # an earlier file's
            self._index(visitor, [path.name])

    def star(self, visitor: str, name: str, starred: bool) -> None:
        """Also as a file, so that stars outlast the index."""
        mark = self._stars / visitor / self.path(visitor, name).name
        try:
            mark.parent.mkdir(parents=True, exist_ok=True)
            if starred:
                mark.touch()
            else:
                mark.unlink(missing_ok=True)
        except OSError as error:
            raise StudioError(f"The star could not be stored: {error.strerror}.") from None
        sql = "UPDATE pictures SET starred = ? WHERE visitor = ? AND name = ?"
        self._database.run(sql, starred, visitor, name)
        self.version += 1

    def delete(self, visitor: str, name: str) -> None:
        path = self.path(visitor, name)
        self._thumbnails.remove(path)
        try:
            path.unlink()
            (self._stars / visitor / name).unlink(missing_ok=True)
        except OSError as error:
            raise StudioError(f"The picture could not be deleted: {error.strerror}.") from None
        self._forget(visitor, [name])

    def follow(self, visitor: str) -> threading.Event:
        """Reads the folder in the background, if it may have changed. The event is its end."""
        modified = None
        with contextlib.suppress(OSError):
            modified = self.folder(visitor).stat().st_mtime_ns
        with self._lock:
            if last := self._readings.get(visitor):
                pause = _MOST_SECONDS if modified == last.folder_modified else last.least_pause
                if not last.done.is_set() or time.monotonic() < last.began + pause:
                    return last.done
            reading = self._readings[visitor] = _Reading(time.monotonic(), modified, not last)

        def read() -> None:
            try:
                self.read_folder(visitor)
            except (StudioError, OSError) as error:
                _log.warning("History could not be read. %s", error)
            finally:
                share = (time.monotonic() - reading.began) / _MOST_SHARE
                reading.least_pause = min(max(_LEAST_SECONDS, share), _MOST_SECONDS)
                reading.done.set()

        threading.Thread(target=read, daemon=True).start()
        return reading.done

    def has_been_read(self, visitor: str) -> bool:
        with self._lock:
            reading = self._readings.get(visitor)
            return reading is not None and (reading.done.is_set() or not reading.is_first)

    def read_folder(self, visitor: str) -> None:
        # The index first, or a picture that is saved meanwhile would look deleted.
        sql = "SELECT name, bytes, modified FROM pictures WHERE visitor = ?"
        known = {row[0]: (row[1], row[2]) for row in self._database.run(sql, visitor)}
        found = indexing.versions(self.folder(visitor))
        if gone := [name for name, version in known.items() if found.get(name) != version]:
            self._forget(visitor, gone)
        new = sorted((name for name in found if known.get(name) != found[name]), reverse=True)
        for start in range(0, len(new), _CHUNK):
            self._index(visitor, new[start : start + _CHUNK])

    def _index(self, visitor: str, names: Sequence[str]) -> None:
        entries = filter(None, (indexing.entry_of(self.folder(visitor) / name) for name in names))
        rows = [(visitor, (self._stars / visitor / e.name).exists(), *e) for e in entries]
        columns = "visitor", "starred", *indexing.Entry._fields
        with self._database.transaction() as connection:
            marks = ", ".join("?" * len(columns))
            connection.executemany(f"REPLACE INTO pictures {columns} VALUES ({marks})", rows)
        if rows:
            self.version += 1

    def _forget(self, visitor: str, names: Sequence[str]) -> None:
        with self._database.transaction() as connection:
            sql = "DELETE FROM pictures WHERE visitor = ? AND name = ?"
            connection.executemany(sql, ((visitor, name) for name in names))
        self.version += 1
        self.removed[visitor] += len(names)


def _condition(visitor: str, query: Query) -> tuple[str, list[Any]]:
    tests: list[tuple[str, Any]] = [("visitor = ?", visitor)]
    words = list(dict.fromkeys(indexing.folded(query.text).split()))[:_MOST_WORDS]
    tests += [("instr(words, ?)", word.removesuffix(".png")) for word in words]
    chosen = {"task": query.task, "model": query.model, "starred": query.starred}
    tests += [(f"{column} = ?", value) for column, value in chosen.items() if value]
    return " AND ".join(test for test, _ in tests), [value for _, value in tests]
