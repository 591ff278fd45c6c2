"""A visitor's pictures as files to fetch: in a chosen format, under chosen names, or as a zip."""

import threading
import time
from typing import NamedTuple

from shardstudio.engine import Engine
from shardstudio.engine.exporting import Export
from shardstudio.errors import BadInput
from shardstudio.events import Tell
from shardstudio.requests.output import Output
from shardstudio.store.jobs import KEPT_DAYS
from shardstudio_ui.files import Files


class Download(NamedTuple):
    path: str
    notices: list[str]


class Downloads:
    def __init__(self, engine: Engine, files: Files) -> None:
        self._engine, self._files = engine, files
        self._packing: set[str] = set()  # the visitors whose zips are being written
        self._lock = threading.Lock()

    def picture(self, visitor: str, export: Export) -> Download:
        if export.is_the_file_itself:
            return Download(self._files.publish(visitor, export.picture), [*export.target.notices])
        with self._files.draft(visitor) as draft:
            name, notices = self._engine.exporter.write(export, draft)
            return Download(self._files.offer(visitor, draft, name, export.picture), notices)

    def job_of(self, visitor: str, name: str, output: Output, tell: Tell) -> Download:
        """A zip of what History has of the job that made this picture."""
        engine, store = self._engine, self._engine.store
        picture = store.history.path(visitor, name)
        if (maker := store.jobs.maker_of(visitor, picture.name)) is None:
            raise BadInput(
                f"The job of this picture is not known, as one is kept for {KEPT_DAYS} days. "
                "Download the picture by itself."
            )
        row, folder = engine.row(maker[0], visitor), picture.parent
        if row.state == "open":
            raise BadInput("That job has not ended. Let it finish, or cancel it.")
        results = sorted(r for r in store.jobs.results(row.id) if (folder / r.name).is_file())
        exports = engine.exporter.of_job(row.id, results, output)
        with self._lock:
            if visitor in self._packing:
                raise BadInput("Another zip of yours is being packed. Wait for that one.")
            self._packing.add(visitor)
        try:
            with self._files.draft(visitor) as draft:
                notices = engine.exporter.write_zip(exports, draft, tell)
                if not all(export.picture.exists() for export in exports):
                    raise BadInput("One of its pictures was deleted meanwhile. Ask for it again.")
                when = time.strftime("%Y%m%d-%H%M%S", time.localtime(row.accepted))
                path = self._files.offer(visitor, draft, f"{when}-pictures.zip", None)
        finally:
            self._packing.remove(visitor)
        if lacking := row.pictures - sum(result.seed is not None for result in results):
            notices.append(
                f"{lacking} of the job's {row.pictures} pictures were deleted or not made."
            )
        return Download(path, notices)
