"""Puts a finished picture on the disk, under its name, once."""

import contextlib
import errno
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.engine.queue.job import Job
from shardstudio.errors import CannotWrite, StudioError
from shardstudio.events import Saved
from shardstudio.imaging import grid
from shardstudio.imaging.metadata.png_record import Record, write_png
from shardstudio.pipelines import picture_work
from shardstudio.pipelines.records import request_records
from shardstudio.planning import Plan
from shardstudio.requests.batches.slots import pictures_of
from shardstudio.store import Store

_LONGEST_STEM = 150  # in bytes, of a file name's 255
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OF_THE_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)  # waiting would not help


class Saver:
    def __init__(
        self, store: Store, pool: PicturePool, public_name: Callable[[str], str] | None
    ) -> None:
        """Without ``public_name``, PNGs hold no settings."""
        self._store, self._pool, self._public_name = store, pool, public_name

    def picture(
        self, job: Job, index: int, resolved: Resolved, plan: Plan, drawn: Image.Image
    ) -> Saved:
        pipeline, request, seed = resolved.pipeline, resolved.request, job.batch.seed(index)
        record = None
        if self._public_name:
            record = _record(job, index, resolved, plan, self._public_name)
        pixels = pipeline.canvas_pixels(request, self._pool.size)
        with self._draft(job, index) as draft:
            arguments = pipeline, request, resolved.stack, drawn, draft, record
            thumbnail = self._pool.run(pixels, picture_work.finish, *arguments)
            name = f"{pipeline.command or request.kind}-{index:03d}-{seed}"
            return Saved(index, self._publish(job, index, seed, name, thumbnail), seed)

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
        with self._draft(job, index) as draft:
            thumbnail = self._pool.run(
                pixels, picture_work.finish_grid, layout, files, draft, sweep
            )
            command = job.known_needs and job.known_needs.pipeline.command
            name = f"{command or job.batch.request.kind}-grid"
            return Saved(index, self._publish(job, index, None, name, thumbnail), None)

    @contextlib.contextmanager
    def _draft(self, job: Job, index: int) -> Iterator[Path]:
        draft = self._store.draft(job.id, index, job.folder)
        try:
            with _explained():
                yield draft
        except Exception:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def _publish(self, job: Job, index: int, seed: int | None, name: str, thumbnail: bytes) -> Path:
        source, store = job.batch.source_of(index), self._store
        path = job.folder / f"{_stem(source) if source else _now()}-{name}.png"
        path = store.publish(job.id, index, seed, path)
        if job.folder == store.history.folder(job.visitor):
            store.thumbnails.keep(path, thumbnail)
            store.history.add(job.visitor, path)
        return path


def save_plain(image: Image.Image, folder: Path, name: str) -> Path:
    """A picture that is no job's result, such as a control map."""
    with _explained():
        return write_png(image, folder / f"{_now()}-{name}.png", None)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space" if error.errno in _FULL else "Check the output folder"
        kind = CannotWrite if error.errno and error.errno not in _OF_THE_NAME else StudioError
        raise kind(
            f"The picture could not be saved: {error.strerror}. {remedy}; earlier pictures are "
            "kept."
        ) from None


def _record(
    job: Job, index: int, resolved: Resolved, plan: Plan, public_name: Callable[[str], str]
) -> Record:
    prompt = job.batch.position(index).prompt
    request = replace(resolved.request, loras=resolved.loras.by_prompt[prompt])
    seed, size = job.batch.seed(index), resolved.inputs.size
    record = request_records.record_of(request, request.prompts[prompt], seed, size, public_name)
    record["inputs"] = {slot: Path(str(f)).parent.name for slot, f in pictures_of(request).items()}
    record["run"] = {
        "strategy": plan.strategy,
        "dtypes": plan.dtypes,
        "tile_vae": plan.tile_vae,
        "int8": job.hardware.int8,
        "fp8": job.hardware.fp8,
        "block_cache": job.hardware.block_cache,
    }
    if depth_model := job.batch.rendering.depth_model:
        record["run"]["depth_model"] = public_name(depth_model)
    if files := request_records.file_records(request, job.spec.lora_copies, public_name):
        record["run"]["files"] = files
    if resolved.found:
        record["run"]["parts"] = dict(resolved.found)
    return record


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def _stem(source: Path) -> str:
    """A path is printed on a line of its own, so it gets no control character."""
    stem = re.sub("[\0-\x1f\x7f-\x9f\ud800-\udfff]", "_", source.stem).lstrip(".")
    # History would take a leading date and time for the result's own.
    stem = re.sub(r"^(\d{8})-(?=\d{6})", r"\1_", stem)
    return stem.encode()[:_LONGEST_STEM].decode(errors="ignore")
