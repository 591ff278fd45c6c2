"""Puts a finished picture on the disk, under its name, once."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.engine.queue.job import Job
from shardstudio.engine.queue.naming import Target
from shardstudio.errors import CannotWrite, StudioError
from shardstudio.events import Notice, Saved
from shardstudio.imaging import grid
from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata.png_record import Record
from shardstudio.imaging.tiles import TileFolder
from shardstudio.pipelines import picture_work
from shardstudio.pipelines.picture_work import Finished
from shardstudio.pipelines.records import request_records
from shardstudio.planning import Plan
from shardstudio.requests.batches.slots import pictures_of
from shardstudio.requests.prepared import TiledInputs
from shardstudio.store import Store

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OF_THE_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)  # waiting would not help


class Saver:
    def __init__(
        self, store: Store, pool: PicturePool, public_name: Callable[[str], str] | None
    ) -> None:
        """Without ``public_name``, PNGs hold no settings."""
        self._store, self._pool, self._public_name = store, pool, public_name

    def picture(
        self,
        job: Job,
        index: int,
        resolved: Resolved,
        plan: Plan | None,
        drawn: Image.Image | TileFolder,
    ) -> Saved:
        """``plan`` is None if no model has drawn any of it."""
        pipeline, request, seed = resolved.pipeline, resolved.request, job.batch.seed(index)
        record = None
        if self._public_name:
            record = _record(job, index, resolved, plan, self._public_name)
        pixels = pipeline.canvas_pixels(request, self._pool.size)
        target = job.names[index]
        with self._draft(job, index) as draft:
            arguments = pipeline, request, resolved.stack, drawn, draft, record, target.encoding
            finished = self._pool.run(pixels, picture_work.finish, *arguments)
            return self._publish(job, index, seed, target, finished)

    def grid(self, job: Job, source: int) -> Saved | None:
        """None if there is nothing to compare."""
        index, layout = job.batch.pictures + source, job.batch.grid(source)
        wanted = set(layout.cells.values())
        named = ((r.picture, job.folder / r.name) for r in self._store.jobs.results(job.id))
        files = {number: path for number, path in named if number in wanted and path.exists()}
        if not files:
            return None
        cell = self._pool.pixels(next(iter(files.values())))
        pixels = cell + min(grid.MOST_PIXELS, cell * len(wanted))
        sweep = None
        if self._public_name:
            sweep = request_records.sweep_record(job.batch, job.spec.loras, self._public_name)
        target = job.names[index]
        with self._draft(job, index) as draft:
            arguments = layout, files, sweep, draft, target.encoding
            finished = self._pool.run(pixels, picture_work.finish_grid, *arguments)
            return self._publish(job, index, None, target, finished)

    @contextlib.contextmanager
    def _draft(self, job: Job, index: int) -> Iterator[Path]:
        draft = self._store.draft(job.id, index, job.folder)
        try:
            with explaining_the_disk():
                yield draft
        except Exception:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def _publish(
        self, job: Job, index: int, seed: int | None, target: Target, finished: Finished
    ) -> Saved:
        store, name = self._store, target.name_as(finished.format)
        path = store.publish(job.id, index, seed, job.folder / name)
        if job.is_for_history:
            store.thumbnails.keep(path, finished.thumbnail)
            store.history.add(job.visitor, path)
        elif path.name != name:
            job.emit(Notice(f"{name!r} is there already, so the new picture is {path.name!r}."))
        for text in (*target.notices, *finished.notices):
            job.emit(Notice(text))
        return Saved(index, path, seed)


def save_plain(image: Image.Image, folder: Path, name: str) -> Path:
    """A picture that is no job's result, such as a control map."""
    with explaining_the_disk():
        return write_png(image, folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}.png", None)


@contextlib.contextmanager
def explaining_the_disk(what: str = "The picture could not be saved") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space" if error.errno in _FULL else "Check the output folder"
        kind = CannotWrite if error.errno and error.errno not in _OF_THE_NAME else StudioError
        raise kind(f"{what}: {error.strerror}. {remedy}; earlier pictures are kept.") from None


def _record(
    job: Job, index: int, resolved: Resolved, plan: Plan | None, public_name: Callable[[str], str]
) -> Record:
    prompt = job.batch.position(index).prompt
    request = replace(resolved.request, loras=resolved.loras.by_prompt[prompt])
    seed, size = job.batch.seed(index), resolved.inputs.size
    record = request_records.record_of(request, request.prompts[prompt], seed, size, public_name)
    record["inputs"] = {slot: Path(str(f)).parent.name for slot, f in pictures_of(request).items()}
    record["run"] = {name: getattr(job.hardware, name) for name in ("int8", "fp8", "block_cache")}
    if plan:
        record["run"] |= {name: getattr(plan, name) for name in ("strategy", "dtypes", "tile_vae")}
    for kind, model in job.batch.rendering.map_models.items():
        record["run"][f"{kind}_model"] = public_name(model)
    if isinstance(resolved.inputs, TiledInputs):
        record["result_size"] = resolved.inputs.tiling.size
        record["size"] = request.size or size  # a small picture makes its tiles smaller
    if files := request_records.file_records(request, job.spec.lora_copies, public_name):
        record["run"]["files"] = files
    if resolved.found:
        record["run"]["parts"] = dict(resolved.found)
    return record
