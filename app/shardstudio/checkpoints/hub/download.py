"""Downloads the files that some parts need, and no others, reporting bytes as they come."""

import contextlib
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import psutil
from huggingface_hub import constants
from huggingface_hub.utils import tqdm

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files.single_files import tokenizer_title
from shardstudio.checkpoints.hub import hub_cache
from shardstudio.checkpoints.hub.sources import Source, cached_source
from shardstudio.checkpoints.stack import Part, Stack
from shardstudio.errors import StudioError
from shardstudio.families import Family
from shardstudio.settings import cache_dir
from shardstudio.units import transfer_text

_HELPERS_BYTES = 10_000_000  # an estimate, for tokenizers and settings
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model")


def missing_files(parts: Iterable[Part]) -> list[tuple[Source, str]]:
    wanted = {
        (p.source.name, file): (p.source, file) for p in parts if p.source for file in p.files
    }
    missing = [(source, file) for source, file in wanted.values() if not source.has_locally(file)]
    # Small files first, so that a cached model that has its weights has everything.
    return sorted(missing, key=lambda item: item[0].sizes[item[1]])


def download_bytes(stack: Stack, parameters: Mapping[str, int]) -> int:
    """What a first job would fetch. For catalog models it is an estimate, made offline."""
    helpers_bytes = _HELPERS_BYTES if missing_helpers(stack) else 0
    return missing_bytes(stack, parameters).total() or helpers_bytes


def missing_bytes(stack: Stack, parameters: Mapping[str, int]) -> Counter[str]:
    """By catalog name or Hub id, without what ``missing_helpers`` gives."""
    sizes: Counter[str] = Counter()
    for source, file in missing_files(stack.parts):
        sizes[source.name] += source.sizes[file]
    for name, part in stack.networks.items():
        if part.catalog_entry and part.single_file:
            sizes[part.catalog_entry] += part.file_bytes or 0
        elif part.catalog_entry:
            entry = catalog.CATALOG[part.catalog_entry]
            in_files = parameters[name] + entry.unloaded_parameters.get(name, 0)
            sizes[entry.name] += _not_cached_bytes(entry, name, in_files)
    return +sizes


def missing_helpers(stack: Stack) -> dict[str, catalog.Entry | None]:
    """In words, the small files that are not here, each with the catalog model that has them."""
    missing: dict[str, catalog.Entry | None] = {}
    for part in stack.helpers.values():
        if part.single_file and not part.source:
            missing[tokenizer_title(part)] = None
        elif part.catalog_entry:
            entry = catalog.CATALOG[part.catalog_entry]
            if not _has_helpers(entry, stack.family):
                missing[f"the tokenizer of {entry.title} with its settings"] = entry
    return missing


def _has_helpers(entry: catalog.Entry, family: Family) -> bool:
    source = cached_source(entry.repo)
    cached = source.sizes.keys() if source else set[str]()
    settings = {
        *("model_index.json", "scheduler/scheduler_config.json"),
        *(f"{name}/config.json" for name in family.networks),
        *(f"{name}/tokenizer_config.json" for name in family.tokenizers),
    }
    return settings <= cached and all(
        any(f"{name}/{file}" in cached for file in _VOCABULARIES) for name in family.tokenizers
    )


def _not_cached_bytes(entry: catalog.Entry, component: str, parameters: int) -> int:
    expected = entry.size_bytes(component, parameters)
    folder = f"{component}/" if len(entry.architecture) > 1 else ""
    source = cached_source(entry.repo)
    if not source or f"{folder}config.json" not in source.sizes:
        return expected
    sizes = {
        file: size
        for file, size in source.sizes.items()
        if file.endswith(".safetensors") and file[: file.rfind("/") + 1] == folder
    }
    cached, is_sharded = sum(sizes.values()), any("-of-" in file for file in sizes)
    # A whole file in 16 bits is enough, whatever the catalog expects.
    return 0 if cached >= 2 * parameters and not is_sharded else max(0, expected - cached)


def free_disk_bytes() -> int:
    cache = Path(constants.HF_HUB_CACHE)
    return shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free


def download(parts: Iterable[Part], report: Callable[[int, int], None]) -> None:
    """``report`` gets the bytes done and the bytes in all."""
    files = missing_files(parts)
    if not files:
        return
    total, done = sum(source.sizes[file] for source, file in files), 0
    remove_abandoned_parts()
    _check_room(total)

    report(0, total)
    for source, file in files:
        size = source.sizes[file]
        with _noting_part_file() as note_part:
            bars = _progress_class(done, done + size, note_part, lambda now: report(now, total))
            source.path(file, bars)
        done += size
        report(done, total)
    for repo, commit in {(source.name, source.commit) for source, _ in files}:
        if commit:
            hub_cache.name_main(repo, commit)


def _progress_class(
    start: int, end: int, begin: Callable[[], None], report: Callable[[int], None]
) -> type[tqdm]:
    """Bars for one file. They report how far the furthest of them has ever come.

    Xet drives two, for the bytes received and the bytes written, and a retry may wind one back.
    """
    furthest = start

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})
            self.received = 0
            begin()

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.received += int(n or 0)
            furthest = max(furthest, min(end, start + self.received))
            report(furthest)

    return Bar


def _check_room(needed_bytes: int) -> None:
    if (free_bytes := free_disk_bytes()) < needed_bytes:
        raise StudioError(
            f"The download is {transfer_text(needed_bytes)} and the disk has "
            f"{transfer_text(free_bytes)} free. Free some space, or point HF_HOME at a larger disk."
        )


@contextlib.contextmanager
def _noting_part_file() -> Iterator[Callable[[], None]]:
    """Gives a function to call once the Hub client has opened its part file.

    The names of those in the shared cache do not say whose they are. So a download notes its file
    in our own cache folder, and holds a lock beside the note for as long as its process lives.
    """
    note = _notes_folder() / f"{uuid.uuid4().hex}.txt"
    with contextlib.ExitStack() as stack:

        def note_open_files() -> None:
            with contextlib.suppress(OSError):  # a download must not need our cache folder
                opened = (file.path for file in psutil.Process().open_files())
                parts = [path for path in opened if path.endswith(".incomplete")]
                if not note.exists():
                    note.parent.mkdir(parents=True, exist_ok=True)
                    stack.callback(_forget_note, note)
                    stack.enter_context(_lock_of(note))
                note.write_text("\n".join(parts), encoding="utf-8")

        yield note_open_files


def remove_abandoned_parts() -> None:
    """Those of our own interrupted downloads. The Hub client never continues one."""
    for note in _notes_folder().glob("*.txt"):
        with contextlib.suppress(OSError):  # filelock.Timeout is one: the download goes on
            with _lock_of(note).acquire(blocking=False):
                for part in note.read_text(encoding="utf-8").splitlines():
                    Path(part).unlink(missing_ok=True)
            _forget_note(note)


def _notes_folder() -> Path:
    return cache_dir() / "downloads"


def _lock_of(note: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(note.with_suffix(".lock"))


def _forget_note(note: Path) -> None:
    note.unlink(missing_ok=True)
    note.with_suffix(".lock").unlink(missing_ok=True)
