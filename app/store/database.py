"""The SQLite file: its schema, and what happens when it is damaged."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.errors import BadInput, StudioError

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
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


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
            if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
                remedy = "Restart the app, which sets it aside"
            raise StudioError(f"The database in --data-dir failed: {error}. {remedy}.") from None

    def run(self, sql: str, *values: Any) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(sql, values).fetchall()

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def _connect(path: Path | None) -> sqlite3.Connection:
    connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
    try:
        _check(connection)
    except BaseException as error:
        connection.close()
        if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
            raise _Damaged from None
        raise
    connection.row_factory = sqlite3.Row
    return connection


def _check(connection: sqlite3.Connection) -> None:
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise BadInput(
            "The store in --data-dir was written by a newer Shard Studio. Upgrade, or choose "
            "another --data-dir."
        )
    if connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise _Damaged
    tables = connection.execute("SELECT count(*) FROM sqlite_master WHERE type = 'table'")
    if tables.fetchone()[0] != (_SCHEMA.count("CREATE TABLE") if version else 0):
        raise _Damaged
    # A commit then outlives a killed process, and does not wait for the disk.
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
    )
    if not version:
        connection.executescript(_SCHEMA)


def _set_aside(path: Path) -> Path:
    target = path.with_stem(f"{path.stem}-damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    for ending in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            path.with_name(path.name + ending).replace(target.with_name(target.name + ending))
    return target
