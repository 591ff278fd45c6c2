"""What the index of History knows of a PNG, read from the file alone."""

import contextlib
import functools
import os
import re
import time
import unicodedata
from pathlib import Path
from typing import NamedTuple

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import read_record

_PNG_END = b"IEND\xaeB`\x82"
_STAMP = re.compile(r"\d{8}-\d{6}(?=-)")
_SHOWN_LENGTH, _SEARCHED_LENGTH = 200, 4000


class Entry(NamedTuple):
    name: str
    made: float
    bytes: int
    modified: int  # in nanoseconds
    task: str | None
    model: str | None
    prompt: str
    words: str


def versions(folder: Path) -> dict[str, tuple[int, int]]:
    """Each PNG's size and time of change, by name."""
    found = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if file.name.endswith(".png") and file.name == _storable(file.name):
                    status = file.stat()
                    found[file.name] = status.st_size, status.st_mtime_ns
    return found


def entry_of(path: Path) -> Entry | None:
    """None for a file that was cut short."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(-len(_PNG_END), os.SEEK_END)
            if file.read() != _PNG_END:
                return None
    except OSError:
        return None
    try:
        record = read_record(path)
    except BadInput:
        record = {}
    task, model, prompt = (_text(record.get(key)) for key in ("pipeline", "model", "prompt"))
    return Entry(
        path.name,
        _made(path.name, status.st_mtime),
        status.st_size,
        status.st_mtime_ns,
        task or None,
        model[:_SHOWN_LENGTH] or None,
        prompt[:_SHOWN_LENGTH],
        folded(f"{prompt[:_SEARCHED_LENGTH]} {path.stem}"),
    )


def input_digests(path: Path) -> frozenset[str]:
    """Of the stored inputs that a picture was made from."""
    try:
        inputs = read_record(path).get("inputs")
    except BadInput:
        return frozenset()
    digests = inputs.values() if isinstance(inputs, dict) else ()
    return frozenset(digest for digest in digests if isinstance(digest, str))


def all_input_digests(folder: Path) -> set[str]:
    """From the files themselves, since the index may be behind them."""
    found = (_inputs_of_version(str(folder), *file) for file in versions(folder).items())
    return set().union(*found)


@functools.lru_cache(maxsize=2**15)
def _inputs_of_version(folder: str, name: str, version: tuple[int, int]) -> frozenset[str]:
    return input_digests(Path(folder, name))


def folded(text: str) -> str:
    """Without case or accents, for searching."""
    text = _storable(text).replace("\0", " ").casefold()
    if text.isascii():
        return text
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))


def _text(value: object) -> str:
    return _storable(value) if isinstance(value, str) else ""


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _made(name: str, modified: float) -> float:
    """The time in the name outlasts copying. The file's own is finer, while the two agree."""
    with contextlib.suppress(ValueError, OverflowError):
        if stamp := _STAMP.match(name):
            named = time.mktime(time.strptime(stamp[0], "%Y%m%d-%H%M%S"))
            return modified if abs(modified - named) < 5 else named
    return modified
