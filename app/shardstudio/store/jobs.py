"""The stored jobs, and the pictures that each has made."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardstudio import drafts
from shardstudio.errors import StudioError
from shardstudio.events import Done, Ending, Failed
from shardstudio.pipelines import request_type
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.batches.slots import fields_with, pictures_of, slots_in, with_slots
from shardstudio.requests.output import Output
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import Lora
from shardstudio.store.database import Database

KEPT_DAYS = 7  # after it has ended
State = Literal["open", "done", "failed", "cancelled"]
_log = logging.getLogger(__name__)
_PROMPT_LENGTH = 200
DELETED = ".deleted"  # in place of a result's name. Its row stays, or it would be made again.
_CANCELLED = ".cancelled"  # ends the name of an empty file, which a full disk still takes
_LAST_KEPT = """
    FROM results WHERE job = id AND EXISTS (
        SELECT 1 FROM pictures WHERE (pictures.visitor, name) = (jobs.visitor, results.name)
    ) ORDER BY saved DESC LIMIT 1
"""
_ROW = f"""
    SELECT id, visitor, task, prompt, pictures, source, rank, accepted, state, ended, message,
        seconds, notices,
        (SELECT count(*) FROM results WHERE job = id AND picture < pictures) AS made,
        (SELECT saved {_LAST_KEPT}) AS last_saved,
        (SELECT name {_LAST_KEPT}) AS last_name
    FROM jobs
"""


@dataclass(frozen=True)
class Spec:
    """All that a job was asked to do."""

    batch: Batch  # its models are looked up, its seed is drawn, and its pictures are stored copies
    loras: tuple[tuple[Lora, ...], ...]  # by prompt
    lora_copies: Mapping[str, Path]  # by source
    previews: bool = False
    # By component, the files that were found for its model. None if they are yet to be sought.
    parts: Mapping[str, str] | None = None


def spec_to_json(spec: Spec, root: Path) -> str:
    """Paths are relative to ``root``, so that the folder can be moved."""

    def relative(files: Mapping[str, object]) -> dict[str, str]:
        return {key: Path(str(file)).relative_to(root).as_posix() for key, file in files.items()}

    request = spec.batch.request
    stored = {
        "task": request.kind,
        "request": asdict(with_slots(request, relative(pictures_of(request)))),
        "sources": [relative(source) for source in spec.batch.sources],
        "sweeps": [asdict(sweep) for sweep in spec.batch.sweeps],
        "loras": [[asdict(lora) for lora in own] for own in spec.loras],
        "lora_copies": relative(spec.lora_copies),
        "previews": spec.previews,
        "rendering": spec.batch.rendering.given,
        "parts": spec.parts,
        "output": asdict(spec.batch.output),
    }
    return json.dumps(stored, default=Path.as_posix)


def spec_from_json(text: str, root: Path) -> Spec:
    def absolute(files: Mapping[str, str]) -> dict[str, Path]:
        return {key: root / file for key, file in files.items()}

    try:
        stored = json.loads(text)
        task, fields = request_type(stored["task"]), stored["request"]
        batch = Batch(
            task(**fields_with(fields, absolute(dict(slots_in(task, fields))))),
            tuple(map(absolute, stored["sources"])),
            tuple(Sweep(sweep["name"], tuple(sweep["values"])) for sweep in stored["sweeps"]),
            rendering=Rendering(**{"int8": False} | stored.get("rendering", {})),
            output=Output(**stored.get("output", {})),
        )
        loras = tuple(tuple(Lora(**lora) for lora in own) for own in stored["loras"])
        copies = absolute(stored["lora_copies"])
        return Spec(batch, loras, copies, stored["previews"], stored.get("parts"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StudioError("The stored job is damaged. Ask for it again.") from None


@dataclass(frozen=True)
class JobRow:
    id: str
    visitor: str
    task: str
    prompt: str  # the start of the first
    pictures: int
    source: str | None  # the digest of its first input
    rank: int  # lower goes first; below 0 if it was moved to the front
    accepted: float
    state: State
    ended: float | None
    message: str  # why it failed
    seconds: float
    notices: list[str]
    made: int
    last_saved: float | None  # of its latest picture that is still in History
    last_name: str | None


class Result(NamedTuple):
    picture: int
    name: str
    seed: int | None  # None for a grid


class Jobs:
    def __init__(self, database: Database, root: Path) -> None:
        self._database, self._root = database, root
        self._unwritten: dict[str, dict[str, Any]] = {}  # endings that a full disk did not take
        self._ending = threading.Lock()  # so that a late ending does not undo a Retry
        for mark in root.glob(f"*{_CANCELLED}"):
            self._unwritten[mark.stem] = {"state": "cancelled", "ended": mark.stat().st_mtime}

    def add(self, job: str, visitor: str, spec: Spec, rank: int, notices: Sequence[str]) -> None:
        batch = spec.batch
        self._database.run(
            "INSERT INTO jobs (id, visitor, task, prompt, pictures, source, rank, accepted, state, "
            "notices, spec) VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'open', ?, ?)",
            *(job, visitor, batch.request.kind, _prompt(spec)),
            *(batch.pictures, _source(spec), rank, time.time(), json.dumps(notices)),
            spec_to_json(spec, self._root),
        )

    def reopen(self, job: str, spec: Spec, rank: int) -> None:
        """Its grids are made anew, as they have gaps."""
        with self._ending, self._database.transaction() as connection:
            connection.execute(
                "UPDATE jobs SET state = 'open', ended = NULL, message = '', rank = ?, spec = ? "
                "WHERE id = ?",
                (rank, spec_to_json(spec, self._root), job),
            )
            connection.execute("DELETE FROM results WHERE job = ? AND seed IS NULL", (job,))
            connection.commit()
            self._written(job)

    def set_spec(self, job: str, spec: Spec) -> None:
        self._update(job, {"spec": spec_to_json(spec, self._root)})

    def trim(self, job: str, spec: Spec) -> None:
        """Of a job that has ended. Its notices go, as they may quote what the spec has lost."""
        self._database.run(
            "UPDATE jobs SET prompt = ?, source = ?, spec = ?, notices = '[]' WHERE id = ?",
            *(_prompt(spec), _source(spec), spec_to_json(spec, self._root), job),
        )

    def remove(self, job: str) -> None:
        self._database.run("DELETE FROM jobs WHERE id = ?", job)

    def use(self, visitor: str, digest: str, besides: Collection[str] = ()) -> bool:
        """Whether any of a visitor's jobs names this input."""
        sql = "SELECT id FROM jobs WHERE visitor = ? AND instr(spec, ?) LIMIT ?"
        found = self._database.run(sql, visitor, f"/{digest}/", len(besides) + 1)
        return any(row[0] not in besides for row in found)

    def cancel(self, job: str) -> None:
        """Raises StudioError if it cannot be stored, since the job would then come back."""
        fields = {"state": "cancelled", "ended": time.time()}
        try:
            self._update(job, fields)
        except StudioError as error:
            try:
                (mark := self._root / f"{job}{_CANCELLED}").touch()
            except OSError:
                raise StudioError(f"The job could not be cancelled. {error}") from None
            drafts.sync_folder(mark.parent)
            self._unwritten[job] = fields

    def write_endings(self) -> None:
        """Those that could not be stored when they happened. Never raises."""
        with self._ending, contextlib.suppress(StudioError):
            for job, fields in list(self._unwritten.items()):
                self._update(job, fields)
                self._written(job)

    def end(self, job: str, ending: Ending, notices: Sequence[str] | None = None) -> None:
        """Never raises: at worst, the job goes on after a restart."""
        fields: dict[str, Any] = {"state": "cancelled", "ended": time.time()}
        if isinstance(ending, Done):
            fields |= {"state": "done", "seconds": ending.seconds}
        elif isinstance(ending, Failed):
            message = ending.message.encode(errors="replace").decode()
            fields |= {"state": "failed", "message": message}
        if notices is not None:
            fields["notices"] = json.dumps(notices)
        try:
            self._update(job, fields)
        except StudioError as error:
            _log.warning("The end of a job was not stored. %s", error)
            self._unwritten[job] = fields

    def set_rank(self, job: str, rank: int) -> None:
        self._database.run("UPDATE jobs SET rank = ? WHERE id = ?", rank, job)

    def spec(self, job: str) -> Spec:
        [(text,)] = self._database.run("SELECT spec FROM jobs WHERE id = ?", job)
        return spec_from_json(text, self._root)

    def find(self, job: str) -> JobRow | None:
        return next(iter(self._rows("WHERE id = ?", job)), None)

    def open(self) -> list[JobRow]:
        rows = self._rows("WHERE state = 'open' ORDER BY rank")
        return [row for row in rows if row.state == "open"]

    def of(self, visitor: str, tasks: Iterable[str], most_ended: int) -> list[JobRow]:
        """The open ones in their order, and then for each task the latest that have ended."""
        rows = []
        with self._database.transaction() as connection:
            for task in tasks:
                mine = f"{_ROW} WHERE visitor = ? AND task = ? AND ended IS"
                rows += connection.execute(f"{mine} NULL", (visitor, task)).fetchall()
                latest = f"{mine} NOT NULL ORDER BY ended DESC LIMIT ?"
                rows += connection.execute(latest, (visitor, task, most_ended)).fetchall()
        jobs = map(self._row, rows)
        return sorted(jobs, key=lambda job: (1, -job.ended) if job.ended else (0, job.rank))

    def without_pictures(self, visitor: str, most: int) -> list[JobRow]:
        """The latest of those that failed or were cancelled."""
        condition = "visitor = ? AND state IN ('failed', 'cancelled') AND last_name IS NULL"
        return self._rows(f"WHERE {condition} ORDER BY ended DESC LIMIT ?", visitor, most)

    def add_result(self, job: str, result: Result) -> None:
        self._database.run("REPLACE INTO results VALUES (?, ?, ?, ?, ?)", job, *result, time.time())

    def remove_result(self, job: str, picture: int) -> None:
        self._database.run("DELETE FROM results WHERE job = ? AND picture = ?", job, picture)

    def mark_deleted(self, visitor: str, name: str) -> list[str]:
        """Returns the jobs that made a picture of this name."""
        rows = "name = ? AND job IN (SELECT id FROM jobs WHERE visitor = ?)"
        found = self._database.run(f"SELECT job FROM results WHERE {rows}", name, visitor)
        self._database.run(f"UPDATE results SET name = ? WHERE {rows}", DELETED, name, visitor)
        return [row[0] for row in found]

    def maker_of(self, visitor: str, name: str) -> tuple[str, Result] | None:
        """The job that made a picture of this name, while that job is kept."""
        rows = self._database.run(
            "SELECT job, picture, name, seed FROM results WHERE name = ? AND job IN "
            "(SELECT id FROM jobs WHERE visitor = ?) ORDER BY saved DESC",
            *(name, visitor),
        )
        return (rows[0][0], Result(*tuple(rows[0])[1:])) if rows else None

    def has_deleted(self, job: str) -> bool:
        sql = "SELECT 1 FROM results WHERE job = ? AND name = ? LIMIT 1"
        return bool(self._database.run(sql, job, DELETED))

    def results(self, job: str) -> list[Result]:
        """In the order in which they were saved."""
        sql = "SELECT picture, name, seed FROM results WHERE job = ? ORDER BY rowid"
        return [Result(*row) for row in self._database.run(sql, job)]

    def visitors(self) -> list[str]:
        return [row[0] for row in self._database.run("SELECT DISTINCT visitor FROM jobs")]

    def forget_old(self) -> None:
        self._database.run("DELETE FROM jobs WHERE ended < ?", time.time() - KEPT_DAYS * 86400)

    @property
    def paused(self) -> bool:
        return bool(self._database.run("SELECT 1 FROM flags WHERE name = 'paused'"))

    @paused.setter
    def paused(self, paused: bool) -> None:
        add, remove = "INSERT OR IGNORE INTO flags VALUES (?)", "DELETE FROM flags WHERE name = ?"
        self._database.run(add if paused else remove, "paused")

    def _update(self, job: str, fields: dict[str, Any]) -> None:
        columns = ", ".join(f"{name} = ?" for name in fields)
        self._database.run(f"UPDATE jobs SET {columns} WHERE id = ?", *fields.values(), job)

    def _written(self, job: str) -> None:
        if self._unwritten.pop(job, None):
            with contextlib.suppress(OSError):
                (self._root / f"{job}{_CANCELLED}").unlink()

    def _rows(self, condition: str, *values: Any) -> list[JobRow]:
        return [self._row(row) for row in self._database.run(f"{_ROW} {condition}", *values)]

    def _row(self, row: Any) -> JobRow:
        fields = dict(row) | self._unwritten.get(row["id"], {})
        return JobRow(**fields | {"notices": json.loads(fields["notices"])})


def _prompt(spec: Spec) -> str:
    return spec.batch.request.prompts[0][:_PROMPT_LENGTH]


def _source(spec: Spec) -> str | None:
    return next((Path(file).parent.name for _, file in spec.batch.files()), None)
