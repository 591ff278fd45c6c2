"""Finished pictures. A folder of PNGs is the whole history, so there is no index to damage."""

import errno
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from PIL import Image

from app.engine.job import OWNER, Job
from app.errors import StudioError
from app.imaging.metadata import Record, write_png
from app.pipelines import records
from app.planning import Plan

_PNG_END = b"IEND\xaeB`\x82"


def folder_of(data_dir: Path, visitor: str) -> Path:
    return data_dir if visitor == OWNER else data_dir / "visitors" / visitor


def record_of(job: Job, index: int, plan: Plan, public_name: Callable[[str], str]) -> Record:
    resolved = job.resolved
    request = replace(resolved.request, loras=job.loras(index))
    record = records.record_of(request, *job.picture(index), resolved.inputs.size, public_name)
    record["run"] = {
        "strategy": plan.strategy,
        "dtypes": plan.dtypes,
        "tile_vae": plan.tile_vae,
        "fp8": job.hardware.fp8,
        "block_cache": job.hardware.block_cache,
    }
    if resolved.found:
        record["run"]["parts"] = dict(resolved.found)
    return record


def save(image: Image.Image, folder: Path, name: str, record: Record | None) -> Path:
    try:
        return write_png(image, folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}.png", record)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Check the output folder"
        raise StudioError(
            f"The picture could not be saved: {error.strerror}. {remedy} and try again; earlier "
            "pictures are kept."
        ) from None


def pictures(folder: Path, start: int = 0, count: int | None = None) -> list[Path]:
    """Newest first. Files that were cut short are passed over."""
    whole = filter(_is_whole, sorted(folder.glob("*.png"), reverse=True))
    return list(itertools.islice(whole, start, None if count is None else start + count))


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(_PNG_END), 2)
            return file.read() == _PNG_END
    except OSError:
        return False
