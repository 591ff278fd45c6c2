"""The SQLite file: its schema, and what happens when it is damaged."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardstudio.errors import BadInput, CannotWrite, StudioError

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, visitor TEXT NOT NULL, task TEXT NOT NULL, prompt TEXT NOT NULL,
    pictures INTEGER NOT NULL, source TEXT, rank INTEGER NOT NULL, accepted REAL NOT NULL,
    state TEXT NOT NULL, ended REAL, message TEXT NOT NULL DEFAULT '',
    seconds REAL NOT NULL DEFAULT 0, notices TEXT NOT NULL, spec TEXT NOT NULL
);
CREATE INDEX jobs_by_visitor ON jobs (visitor, task, ended);
CREATE TABLE results (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, picture INTEGER NOT NULL,
    name TEXT NOT NULL, seed INTEGER, saved REAL NOT NULL, PRIMARY KEY (job, picture)
);
CREATE TABLE pictures (
    visitor TEXT NOT NULL, name TEXT NOT NULL, made REAL NOT NULL, bytes INTEGER NOT NULL,
    modified INTEGER NOT NULL, starred INTEGER NOT NULL, task TEXT, model TEXT,
    prompt TEXT NOT NULL, words TEXT NOT NULL, PRIMARY KEY (visitor, name)
);
CREATE INDEX pictures_by_time ON pictures (visitor, made, name);
CREATE INDEX pictures_by_model ON pictures (visitor, model);
CREATE TABLE flags (name TEXT PRIMARY KEY);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_SMALLEST_PAGE_BYTES = 512
_NO_VERSION = 100  # from here on, the number is damage
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_UNWRITABLE = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
)


class _Damaged(Exception):
    pass


class Database:
    """One connection, which threads take in turn."""

    def __init__(self, path: Path | None) -> None:
        """Without a path, it lives in memory."""
        self.set_aside: Path | None = None  # where a damaged file went
        self._lock = threading.Lock()
        try:
            self._connection = _connect(path)
        except _Damaged:
            assert path is not None
            self.set_aside = _set_aside(path)
            self._connection = _connect(path)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.Error as error:
            remedy = "Check that its disk has room and can be written"
            if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) in _DAMAGED:
                remedy = "Restart the app, which sets it aside"
            kind = CannotWrite if code in _UNWRITABLE else StudioError
            raise kind(f"The database in --data-dir failed: {error}. {remedy}.") from None

    def run(self, sql: str, *values: Any) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(sql, values).fetchall()

    def purge(self) -> None:
        """Leaves no trace of deleted rows, in the file's free pages or in its log."""
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            # VACUUM needs room. Without it, secure_delete has still overwritten the rows.
            with self._lock, contextlib.suppress(sqlite3.Error):
                self._connection.execute(statement).fetchall()

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def _connect(path: Path | None) -> sqlite3.Connection:
    try:
        return _connect_as(path, "NORMAL")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF not in _UNWRITABLE:
            raise
        # This keeps the log's index in memory, for which a full disk has no room.
        return _connect_as(path, "EXCLUSIVE")


def _connect_as(path: Path | None, locking_mode: str) -> sqlite3.Connection:
    is_new = path is not None and not path.exists()
    if path and not is_new and path.stat().st_size < _SMALLEST_PAGE_BYTES:
        raise _Damaged  # SQLite may take it for a new one, and then deletes its log
    connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
    try:
        connection.execute(f"PRAGMA locking_mode = {locking_mode}")
        if not (version := _checked_version(connection)):
            connection.executescript(_SCHEMA)
        elif version > VERSION:
            raise BadInput(
                "The store in --data-dir was written by a newer Shard Studio. Upgrade, or choose "
                "another --data-dir."
            )
        # A commit waits for the disk, so that an accepted job outlasts a power cut.
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            "PRAGMA secure_delete = ON;"
        )
    except BaseException:
        connection.close()
        if path and is_new:  # or the next start would report it as damaged
            path.unlink(missing_ok=True)
        raise
    connection.row_factory = sqlite3.Row
    return connection


def _checked_version(connection: sqlite3.Connection) -> int:
    """0 for a new file. Raises _Damaged."""
    try:
        [(version,)] = connection.execute("PRAGMA user_version")
        [(verdict,)] = connection.execute("PRAGMA integrity_check(1)")
        is_whole = verdict == "ok" and 0 <= version < _NO_VERSION
        if is_whole and version <= VERSION:
            with contextlib.closing(sqlite3.connect(":memory:")) as model:
                model.executescript(_SCHEMA if version else "")
                is_whole = _columns(connection) == _columns(model)
    except UnicodeDecodeError:  # SQLite's complaint quotes the damage
        is_whole = False
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF not in _DAMAGED:
            raise
        is_whole = False
    if not is_whole:
        raise _Damaged
    return version


def _columns(connection: sqlite3.Connection) -> set[tuple[str, str]]:
    names = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    return set(connection.execute(f"{names} WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%'"))


def _set_aside(path: Path) -> Path:
    target = path.with_stem(f"{path.stem}-damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    for ending in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            path.with_name(path.name + ending).replace(target.with_name(target.name + ending))
    return target
