"""Which variant a single file is taken as, where several have the same shapes.

The user's corrections are kept in a file that docs/formats.md describes.
"""

import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from shardstudio import drafts
from shardstudio.checkpoints.hub.sources import fingerprint_of
from shardstudio.errors import BadInput, ModelError, StudioError
from shardstudio.families import family_of
from shardstudio.models.family import Variant
from shardstudio.models.shapes import Config
from shardstudio.settings import default_config_file

# What diffusers and the Hub's cache call the file and the folders of any model.
_UNTELLING = re.compile(r"(diffusion_pytorch_)?model\..*|transformer|snapshots|[0-9a-f]{40}")
_writing = threading.Lock()


@dataclass(frozen=True)
class Assumption:
    file: Path
    variants: tuple[Variant, ...]
    taken: Variant
    ground: str  # follows "is taken as ...,"
    is_confirmed: bool = False  # by the user

    @property
    def statement(self) -> str:
        return f"{self.file.name} is taken as {self.taken.title}, {self.ground}."

    @property
    def remedy(self) -> str:
        others = " or ".join(f"--variant {v.name}" for v in self.variants if v != self.taken)
        return f"If that is wrong, correct it once: with {others}, or below Model in the page."

    def correct(self, name: object) -> None:
        _remember(self.file, _named(name, self.variants, self.file).name)

    def check(self, wanted: Sequence[str]) -> None:
        """Raises ModelError if that variant cannot serve as one of the wanted kinds."""
        if self.taken.refusal:
            raise ModelError(f"{self.statement} {self.taken.refusal} {self.remedy}")
        if not _serves(self.taken, wanted):
            raise ModelError(f"{self.statement} That model cannot do this job. {self.remedy}")


def assume(
    file: Path,
    variants: tuple[Variant, ...],
    wanted: Sequence[str],
    asked: str | None,
    base_options: Callable[[], Config],
) -> Assumption:
    """``asked`` names a variant for one job."""
    own = _of_file(file, variants, wanted, base_options)
    if asked and asked.lower() != own.taken.name:
        return Assumption(file, variants, _named(asked, variants, file), "for these settings only")
    return own


def _of_file(
    file: Path,
    variants: tuple[Variant, ...],
    wanted: Sequence[str],
    base_options: Callable[[], Config],
) -> Assumption:
    def taken(variant: Variant, ground: str, is_confirmed: bool = False) -> Assumption:
        return Assumption(file, variants, variant, ground, is_confirmed)

    usual, corrected = variants[-1], _corrected_variant(file)
    for variant in variants:
        if variant.name == corrected:
            return taken(variant, "as it was set", is_confirmed=True)
    names = reversed(file.absolute().parts)
    name = next(name for name in names if not _UNTELLING.fullmatch(name))
    for variant in variants:
        if re.search(variant.in_name, name):
            return taken(variant, "by its name" if name == file.name else "by its folder's name")
    for variant in variants:
        if variant.options and variant.options.items() <= base_options().items():
            return taken(variant, "like its base")
    serving = (variant for variant in reversed(variants) if _serves(variant, wanted))
    return taken(next(serving, usual), "though neither its shapes nor its name tell")


def _named(name: object, variants: Sequence[Variant], file: Path) -> Variant:
    if variant := next((own for own in variants if own.name == str(name).lower()), None):
        return variant
    names = ", ".join(variant.name for variant in variants)
    raise BadInput(f"{file.name} cannot be that variant. Choose from {names}.")


def _serves(variant: Variant, wanted: Sequence[str]) -> bool:
    family = family_of(variant.kind)
    assert family is not None
    return variant.kind in wanted or family.also_serves_as.get(variant.kind) in wanted


class _Correction(BaseModel):
    path: str
    fingerprint: str
    variant: str

    def is_of(self, path: str, fingerprint: str) -> bool:
        """It follows a file that is moved, and ends when other weights take the file's place."""
        is_same_or_moved = self.path == path or not os.path.lexists(self.path)
        return self.fingerprint == fingerprint and is_same_or_moved


class _Corrections(BaseModel):
    version: Literal[1] = 1
    files: list[_Correction] = []


def _corrected_variant(file: Path) -> str | None:
    if not (corrections := _read_corrections().files):
        return None
    path, fingerprint = _real_path(file), fingerprint_of(file)
    fitting = [own for own in corrections if own.is_of(path, fingerprint)]
    return max(fitting, key=lambda own: own.path == path).variant if fitting else None


def _remember(file: Path, variant: str) -> None:
    new = _Correction(path=_real_path(file), fingerprint=fingerprint_of(file), variant=variant)
    store = _corrections_file()
    with _writing:
        others = [own for own in _read_corrections().files if own.path != new.path]
        text = _Corrections(files=[*others, new]).model_dump_json(indent=2)
        try:
            with drafts.replacing(store) as draft:
                draft.write_text(text, "utf-8")
        except OSError as error:
            raise StudioError(
                f"{store} cannot be written: {error.strerror}. Make its folder writable."
            ) from None


def _corrections_file() -> Path:
    return default_config_file().with_name("variants.json")


def _read_corrections() -> _Corrections:
    store = _corrections_file()
    try:
        return _Corrections.model_validate_json(store.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return _Corrections()
    except (OSError, UnicodeError, ValidationError):
        raise BadInput(
            f"{store} says which variant each of your files is, but it is damaged, closed to "
            "this user, or from a newer release. Mend it, or remove it."
        ) from None


def _real_path(file: Path) -> str:
    return os.fsencode(os.path.realpath(file)).decode(errors="replace")
