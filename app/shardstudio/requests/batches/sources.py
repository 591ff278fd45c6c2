"""From a folder or several files to the sources of a batch, with their masks matched by name."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardstudio.errors import BadInput
from shardstudio.requests.batches import Batch
from shardstudio.requests.batches.slots import fields_with, pictures_of, role_of, slots_in
from shardstudio.requests.batches.sweeps import Sweep
from shardstudio.requests.tasks import Request, Values

_MASK = "mask"
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif"),
)
_MASK_MARK = re.compile(r"[-_. ]mask(?:label)?$|^mask[-_. ]")
_MOST_NAMED = 5


class Many(tuple[Path, ...]):
    """Stands in a request's fields in the place of one picture."""


def one_or_many(paths: Sequence[Path]) -> Path | Many:
    """A lone file stays as it is. A folder stands for its files."""
    if len(paths) == 1 and not paths[0].is_dir():
        return paths[0]
    groups = (_in_folder(path) if path.is_dir() else [path] for path in paths)
    return Many(dict.fromkeys(file for group in groups for file in group))


def _in_folder(folder: Path) -> Many:
    """Its own files, and not those of its subfolders."""
    try:
        files = Many(path for path in folder.iterdir() if not path.is_dir())
    except OSError as error:
        raise BadInput(f"The folder {folder} cannot be read: {error.strerror}.") from None
    if not files:
        raise BadInput(f"The folder {folder} has no files. Subfolders are not searched.")
    return files


def batch_of(task: type[Request], fields: Values, sweeps: Sequence[str] = ()) -> Batch:
    """The first slot that has ``Many`` leads, and other such slots are matched to it by name."""
    notices: list[str] = []
    many = {slot: files for slot, files in slots_in(task, fields) if isinstance(files, Many)}
    pictures = {files: _pictures(files, notices) for files in dict.fromkeys(many.values())}
    listed = {slot: pictures[files] for slot, files in many.items()}
    sources = _sources(listed, task, fields, notices) if listed else ()
    fields = fields_with(fields, sources[0]) if sources else fields
    parsed = tuple(Sweep.parse(task, text) for text in sweeps)
    request = task(**fields)
    if sources and len(pictures_of(request)) < len(list(slots_in(task, fields))):
        raise BadInput("A control of this batch has no ControlNet. Name one, or leave it out.")
    return Batch(request, sources, parsed, tuple(notices))


def _pictures(files: Many, notices: list[str]) -> list[Path]:
    shown = sorted((file for file in files if not file.name.startswith(".")), key=_natural)
    if others := [file for file in shown if file.suffix.lower() not in _SUFFIXES]:
        notices.append(f"Left out, as they are not named as pictures: {_named(others)}.")
    if len(others) == len(shown):
        raise BadInput(
            f"There is no picture among {_named(shown or files)}. Use JPEG, PNG, WebP, BMP, GIF, "
            "TIFF, AVIF or HEIC."
        )
    return [file for file in shown if file.suffix.lower() in _SUFFIXES]


def _sources(
    listed: dict[str, list[Path]], task: type[Request], fields: Values, notices: list[str]
) -> tuple[Mapping[str, Path], ...]:
    lead, *_ = listed
    if lead != _MASK and _MASK in task.options():
        _set_masks_apart(listed, lead, fields.get(_MASK), notices)
    elif lead == _MASK and isinstance(picture := fields.get("image"), Path):
        if _candidates(picture, _by_name(listed[_MASK])):
            return ({"image": picture, _MASK: _matched([picture], listed[_MASK], _MASK)[0]},)
        notices.append(f"No mask is named after {picture.name!r}, so each of them is tried on it.")
    columns = {slot: _matched(listed[lead], files, slot) for slot, files in listed.items()}
    return tuple(
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    )


def masks_among(files: Sequence[Path]) -> list[Path]:
    """Such as a-mask.png beside a.jpg."""
    stems = {_stem(file) for file in files}
    return [file for file in files if _stem(file) != _unmarked(file) and _unmarked(file) in stems]


def _set_masks_apart(
    listed: dict[str, list[Path]], lead: str, given: Any, notices: list[str]
) -> None:
    """A mask that lies among the pictures is not one of them."""
    masks = masks_among(listed[lead])
    if given is None or listed.get(_MASK) == listed[lead]:
        if masks:
            listed[_MASK] = masks
        elif given is not None:
            raise BadInput("No mask is among the pictures. Name that of a.jpg as a-mask.png.")
    by_name = _by_name(listed.get(_MASK, []))
    used = {mask for file in listed[lead] for mask in _candidates(file, by_name)}
    used.update([given] if isinstance(given, Path) else [])
    if unused := [file for file in masks if file not in used]:
        notices.append(f"Left out, as they are named as masks: {_named(unused)}.")
    used.update(masks)
    listed[lead] = [file for file in listed[lead] if file not in used]
    if not listed[lead]:
        raise BadInput("All of the pictures are masks too. Give the pictures to repaint.")


def _matched(leads: list[Path], files: list[Path], slot: str) -> list[Path]:
    if files == leads:
        return files
    role, by_name, matched, lacking = role_of(slot), _by_name(files), [], []
    for lead in leads:
        found = _candidates(lead, by_name)
        if len(found) > 1:
            raise BadInput(f"{_named(found)} could each be the {role} of {lead.name!r}. Keep one.")
        matched += found
        if not found:
            lacking.append(lead)
    if lacking:
        stem = lacking[0].stem
        endings = (".png", "-mask.png") if slot == _MASK else (".png",)
        names = " or ".join(repr(stem + ending) for ending in endings)
        raise BadInput(f"There is no {role} for {_named(lacking)}. Name it as {names}.")
    return matched


def _by_name(files: list[Path]) -> dict[str, list[Path]]:
    by_name: dict[str, list[Path]] = {}
    for file in files:
        for name in {_stem(file), _unmarked(file)}:
            by_name.setdefault(name, []).append(file)
    return by_name


def _candidates(lead: Path, by_name: Mapping[str, list[Path]]) -> list[Path]:
    found = by_name.get(folded(lead.name)) or by_name.get(_stem(lead), [])
    return [file for file in found if file != lead]


def folded(name: str) -> str:
    """Windows and macOS ignore case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def _stem(file: Path) -> str:
    return folded(file.stem)


def _unmarked(file: Path) -> str:
    return _MASK_MARK.sub("", _stem(file), count=1)


def _natural(file: Path) -> tuple[list[Any], bytes]:
    """So that 2 comes before 10."""
    parts = re.split("([0-9]+)", folded(file.name))
    return [int(p) if n % 2 else p for n, p in enumerate(parts)], os.fsencode(file)


def _named(files: Iterable[Path]) -> str:
    names = [repr(file.name) for file in files]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
