"""The name and the format of each of a job's files."""

import functools
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from pathvalidate import sanitize_filename

from shardstudio import pipelines
from shardstudio.errors import BadInput
from shardstudio.imaging.io import formats
from shardstudio.imaging.io.writing import SUFFIXES, Encoding
from shardstudio.requests.batches import Batch
from shardstudio.requests.batches.slots import pictures_of
from shardstudio.requests.batches.sources import folded
from shardstudio.requests.output import Output, fields_in
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.tasks import WEIGHT_SUFFIXES

_LONGEST_STEM, _LONGEST_PROMPT, _LONGEST_NAME = 150, 80, 230  # in bytes, of a file name's 255
_ENDINGS = {"png": (".png",), "jpeg": (".jpg", ".jpeg", ".jpe", ".jfif"), "webp": (".webp",)}


class Target(NamedTuple):
    """A file that is to be written."""

    stem: str
    suffix: str
    encoding: Encoding
    notices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.stem + self.suffix

    def name_as(self, written_format: str) -> str:
        """A picture that is too large for its format gets another."""
        is_as_asked = written_format == self.encoding.format
        return self.name if is_as_asked else self.stem + SUFFIXES[written_format]


class Names:
    """By the number of a picture or a grid. ``task`` is the word for the job's pipeline."""

    def __init__(
        self,
        batch: Batch,
        task: str,
        output: Output,
        when: float | None = None,
        *,
        deleted: Collection[int] = (),
        origin: Callable[[Path], Path] = lambda file: file,
    ) -> None:
        """Without ``when``, a name has the time at which it is asked for.

        ``origin`` gives the photo that stands behind an input.
        """
        self._batch, self._task, self._output, self._when = batch, task, output, when
        self._deleted, self._origin = deleted, functools.cache(origin)

    def __getitem__(self, number: int) -> Target:
        """With a template, pictures that would share a name are told apart by -2, -3 and so on."""
        if self._output.name:
            return self._distinct[number]
        end = "{number}-{seed}" if number < self._batch.pictures else "grid"
        if not self._batch.sources:
            return self._target(number, f"{{date}}-{{time}}-{{task}}-{end}")
        target = self._target(number, f"{{stem}}-{{task}}-{end}")
        # History would take a leading date and time for the result's own.
        return target._replace(stem=re.sub(r"^(\d{8})-(?=\d{6})", r"\1_", target.stem))

    def input_of(self, number: int) -> Path | None:
        """The file that gives it its stem and its format."""
        first = next(iter(pictures_of(self._batch.request).values()), None)
        file = self._batch.source_of(number) or first
        return self._origin(Path(str(file))) if file else None

    def photo_of(self, number: int) -> Path | None:
        if number >= self._batch.pictures:
            return None
        photo = self._batch.variant(self._batch.position(number).variant).photo
        return self._origin(Path(str(photo))) if photo else None

    def check_apart(self) -> None:
        """Raises BadInput if only their order tells two inputs' results apart."""
        if not self._output.name:
            return
        owners: dict[str, Path] = {}
        for number, target in self._distinct.items():
            if (source := self._batch.source_of(number)) is None:
                continue
            for name in (self._as_asked(number).name, target.name):
                if (other := owners.setdefault(folded(name), source)) != source:
                    raise BadInput(
                        f"{other.name!r} and {source.name!r} would both give {name!r}, so "
                        "--skip-existing could not tell their results apart. Rename one, or put "
                        "{stem} in --name."
                    )

    @functools.cached_property
    def _distinct(self) -> dict[int, Target]:
        targets, counts = {}, dict[str, int]()
        for number in self._numbers():
            target = first = self._as_asked(number)
            while folded(target.name) in counts:
                counts[folded(first.name)] += 1
                target = first._replace(stem=f"{first.stem}-{counts[folded(first.name)]}")
            counts[folded(target.name)] = 1
            targets[number] = target
        return targets

    def _numbers(self) -> list[int]:
        """A deleted picture keeps its name, unless its job has forgotten what that was made of."""
        batch, has_prompt = self._batch, "prompt" in fields_in(self._output.name or "")

        def made_of(number: int) -> tuple[int, int]:
            if number >= batch.pictures:
                return number - batch.pictures, 0
            variant, prompt, _ = batch.position(number)
            return variant // batch.combinations, prompt * has_prompt

        numbers = range(batch.pictures + batch.grids)
        known = {made_of(number) for number in numbers if number not in self._deleted}
        return [number for number in numbers if made_of(number) in known]

    def _as_asked(self, number: int) -> Target:
        ending = "" if number < self._batch.pictures else "-grid"
        return self._target(number, f"{self._output.name}{ending}")

    def _target(self, number: int, template: str) -> Target:
        batch, source = self._batch, self.input_of(number)
        picture = number
        if number >= batch.pictures:  # a grid takes after its first picture
            picture = min(batch.grid(number - batch.pictures).cells.values())
        fields = {
            "stem": source.stem if source else "",
            "number": f"{number:03d}",
            "seed": str(batch.seed(picture)),
            "prompt": split_tags(batch.request.prompts[batch.position(picture).prompt])[0],
            "model": batch.request.model or "",
            "task": self._task,
        }
        stem = filled(template, fields, self._when or time.time())
        photo = self.photo_of(number) if self._output.keep_location else None
        return target_of(stem, self._output, source, photo)


def target_of(stem: str, output: Output, source: Path | None, photo: Path | None) -> Target:
    """``source`` is the input that ``same`` refers to."""
    name, suffix, notices = output.format, None, []
    if name == "same":
        name = formats.format_of(source).lower() if source else "png"  # type: ignore[assignment]
        if source and name not in SUFFIXES:
            notices.append(f"Only PNG, JPEG and WebP are written, so {name.upper()} becomes PNG.")
            name = "png"
        elif source and source.suffix.lower() in _ENDINGS[name]:
            suffix = source.suffix
    encoding = Encoding(name, output.quality, photo if output.keep_location else None)
    return Target(stem, suffix or SUFFIXES[name], encoding, tuple(notices))


def filled(template: str, fields: Mapping[str, str], when: float) -> str:
    """A name that any system takes, and that leads to no other folder."""
    date, clock = time.strftime("%Y%m%d %H%M%S", time.localtime(when)).split()
    model = PurePath(fields["model"].replace("\\", "/"))
    values = {
        **fields,
        "stem": _cut(fields["stem"].lstrip("."), _LONGEST_STEM) or f"{date}-{clock}",
        "prompt": _cut(" ".join(fields["prompt"].split()), _LONGEST_PROMPT).strip(),
        "model": model.stem if model.suffix.lower() in WEIGHT_SUFFIXES else model.name,
        "date": date,
        "time": clock,
    }
    name = _cut(template.format_map(values), _LONGEST_NAME).lstrip(". ")
    return sanitize_filename(name, "_", platform="universal") or fields["number"]


def _cut(text: str, most_bytes: int) -> str:
    """A path is printed on a line of its own, so it gets no control character."""
    text = re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\ud800-\udfff]", "_", text)
    return text.encode()[:most_bytes].decode(errors="ignore")


def check_repeatable(batch: Batch, folder: Path) -> None:
    """For going on with a folder. Raises BadInput if another run would give other names."""
    if _identity(folder) in {
        _identity(f.parent) for files in batch.sources for f in files.values()
    }:
        raise BadInput(
            "--out is the folder of the inputs, so the next run would take the results for more "
            "inputs. Choose another --out."
        )
    has_input = bool(pictures_of(batch.request))
    template = batch.output.name or ("{stem}{number}" if batch.sources else "{time}")
    used = fields_in(template)
    is_seeded = batch.request.seed is not None or any(s.name == "seed" for s in batch.sweeps)
    if "number" in used and batch.sources:
        cause, remedy = "a number that moves as files are added", 'Give --name "{stem}"'
    elif "seed" in used and not is_seeded:
        cause, remedy = "a random seed", "Give --seed, or leave it out of --name"
    elif used & {"date", "time"} or ("stem" in used and not has_input):
        example = "{stem}" if has_input else "{prompt}"
        cause, remedy = "the time", f'Give a --name without it, such as "{example}"'
    else:
        return
    raise BadInput(f"--skip-existing finds files by name, and these names have {cause}. {remedy}.")


def existing(names: Names, asked: Batch, folder: Path) -> set[int]:
    """The numbers whose files are there. Raises BadInput if one of those is an input."""
    paths = {number: folder / names[number].name for number in range(asked.pictures + asked.grids)}
    there = {number: path for number, path in paths.items() if os.path.lexists(path)}
    inputs = {_identity(file) for _, file in asked.files() if isinstance(file, Path)} - {None}
    for path in there.values():
        if _identity(path) in inputs:
            raise BadInput(
                f"A result would be named {path.name!r}, which is one of the inputs. Choose "
                "another --out, or another --name."
            )
    return set(there)


def _identity(path: Path) -> str | None:
    """The same for every spelling of one file's path."""
    return folded(os.path.realpath(path)) if path.exists() else None


def task_and_number(name: str) -> tuple[str, int] | None:
    """From a name in History. Its word for the task may be a family's, such as sdxl."""
    words = "|".join(pipelines.commands())
    found = re.search(rf"-({words})-(?:(\d+)-\d+|grid)(-[0-9a-f]{{8}})?\.png$", name)
    return (found[1], int(found[2] or 0)) if found else None
