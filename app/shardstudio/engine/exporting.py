"""Copies of History's PNGs as a client wants them: in another format, under other names."""

import functools
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardstudio import drafts
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.queue import naming
from shardstudio.engine.queue.naming import Names, Target
from shardstudio.errors import BadInput
from shardstudio.events import Progress, Tell
from shardstudio.imaging.metadata.png_record import Record, read_record
from shardstudio.pipelines import picture_work
from shardstudio.pipelines.records import request_records
from shardstudio.requests.batches.slots import with_slots
from shardstudio.requests.output import Output
from shardstudio.store import Store
from shardstudio.store.jobs import DELETED, Result

_INPUT_GONE = (
    "The input picture is no longer stored, so its name, its format and its location are not known."
)
_MOST_GENERATIONS = 50


class Export(NamedTuple):
    picture: Path  # in History
    target: Target

    @property
    def needs_encoding(self) -> bool:
        return self.target.encoding.format != "png" or bool(self.target.encoding.location_from)

    @property
    def is_the_file_itself(self) -> bool:
        return not self.needs_encoding and self.target.name == self.picture.name


class Exported(NamedTuple):
    name: str
    notices: list[str]


class Exporter:
    def __init__(self, store: Store, pool: PicturePool) -> None:
        self._store, self._pool = store, pool

    def of_job(
        self, job_id: str, results: Sequence[Result], output: Output | None = None
    ) -> list[Export]:
        """Without ``output``, as the job was asked for."""
        if not results:
            return []
        if (row := self._store.jobs.find(job_id)) is None:
            raise BadInput("That job's pictures have been deleted.")
        batch = self._store.jobs.spec(job_id).batch
        output, folder = output or batch.output, self._store.history.folder(row.visitor)
        deleted = {r.picture for r in self._store.jobs.results(job_id) if r.name == DELETED}
        task, _ = naming.task_and_number(results[0].name) or (row.task, 0)
        origin = functools.partial(self._origin, row.visitor)
        names = Names(batch, task, output, row.accepted, deleted=deleted, origin=origin)
        exports = []
        for result in results:
            picture, target = folder / result.name, names[result.picture]
            if not output.name:
                target = target._replace(stem=picture.stem)
            inputs = names.input_of(result.picture), names.photo_of(result.picture)
            if _needs_its_input(output) and not all(f.exists() for f in inputs if f):
                encoding = naming.target_of("", output, inputs[0], None).encoding
                target = target._replace(encoding=encoding, notices=(_INPUT_GONE,))
            exports.append(Export(picture, target))
        return exports

    def of_picture(self, visitor: str, name: object, output: Output) -> Export:
        picture = self._store.history.path(visitor, name)
        if maker := self._store.jobs.maker_of(visitor, picture.name):
            return self.of_job(maker[0], [maker[1]], output)[0]
        return Export(picture, self._by_its_record(visitor, picture, output))

    def write(self, export: Export, draft: Path) -> Exported:
        picture, target = export
        if not export.needs_encoding:
            shutil.copyfile(picture, draft)
            return Exported(target.name, list(target.notices))
        written = self._pool.read(picture_work.convert, picture, draft, target.encoding)
        return Exported(target.name_as(written.format), [*target.notices, *written.notices])

    def write_zip(self, exports: Sequence[Export], draft: Path, tell: Tell) -> list[str]:
        """Returns notices."""
        notices = []
        with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
            for done, export in enumerate(exports):
                tell(Progress("Packing", done, len(exports)))
                with drafts.draft_in(draft.parent) as member:
                    exported = self.write(export, member)
                    archive.write(member, exported.name)
                notices += exported.notices
        return list(dict.fromkeys(notices))

    def _by_its_record(self, visitor: str, picture: Path, output: Output) -> Target:
        """For a picture that has outlasted its job."""
        record, inputs, photo = self._made_from(visitor, picture)
        source = self._origin(visitor, inputs[0]) if inputs else None
        photo, stem = photo and self._origin(visitor, photo), picture.stem
        if output.name:
            task, number = naming.task_and_number(picture.name) or (record.get("pipeline", ""), 0)
            fields = {name: str(record.get(name, "")) for name in ("seed", "prompt", "model")}
            fields |= {"stem": (source or picture).stem, "task": task, "number": f"{number:03d}"}
            stem = naming.filled(output.name, fields, picture.stat().st_mtime)
        if all(file.exists() for file in (source, photo) if file):
            return naming.target_of(stem, output, source, photo)
        notices = (_INPUT_GONE,) if _needs_its_input(output) or output.name else ()
        return naming.target_of(stem, output, None, None)._replace(notices=notices)

    def _origin(self, visitor: str, file: Path) -> Path:
        """A result that was sent on stands for the photo that it was made of, which may be gone."""
        for _ in range(_MOST_GENERATIONS):
            is_a_result = naming.task_and_number(file.name) and file.exists()
            if not (is_a_result and (photo := self._made_from(visitor, file)[2])):
                break
            file = photo
        return file

    def _made_from(self, visitor: str, picture: Path) -> tuple[Record, list[Path], Path | None]:
        """Its record, its inputs, and the photo among those. A path stands for one that is gone."""
        try:
            record = read_record(picture)
            request = request_records.request_of(record)
        except BadInput:  # it has none of ours
            return {}, [], None
        gone = self._store.root / "gone" / picture.name
        digests = request_records.input_digests(record, request)
        inputs = {slot: self._store.inputs.find(visitor, d) or gone for slot, d in digests.items()}
        photo = with_slots(request, inputs).photo
        return record, list(inputs.values()), photo if isinstance(photo, Path) else None


def _needs_its_input(output: Output) -> bool:
    return output.keep_location or output.format == "same"
