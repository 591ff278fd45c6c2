"""Keeps which variant the user has said that a file is. docs/formats.md describes the file."""

import os
import threading
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from shardstudio import drafts
from shardstudio.checkpoints.files.versions import fingerprint_of
from shardstudio.errors import BadInput, StudioError
from shardstudio.settings import default_config_file

_writing = threading.Lock()


class _Correction(BaseModel):
    path: str
    fingerprint: str
    variant: str

    def is_of(self, path: str, fingerprint: str) -> bool:
        """It follows a file that is moved, and ends when other weights take the file's place."""
        is_same_or_moved = self.path == path or not os.path.lexists(self.path)
        return self.fingerprint == fingerprint and is_same_or_moved


class _Stored(BaseModel):
    version: Literal[1] = 1
    files: list[_Correction] = []


def corrected_variant(file: Path) -> str | None:
    if not (corrections := _read().files):
        return None
    path, fingerprint = _real(file), fingerprint_of(file)
    fitting = [own for own in corrections if own.is_of(path, fingerprint)]
    return max(fitting, key=lambda own: own.path == path).variant if fitting else None


def remember(file: Path, variant: str) -> None:
    new = _Correction(path=_real(file), fingerprint=fingerprint_of(file), variant=variant)
    with _writing:
        others = [own for own in _read().files if own.path != new.path]
        try:
            with drafts.replacing(_place()) as draft:
                draft.write_text(_Stored(files=[*others, new]).model_dump_json(indent=2), "utf-8")
        except OSError as error:
            raise StudioError(
                f"{_place()} cannot be written: {error.strerror}. Make its folder writable."
            ) from None


def _place() -> Path:
    return default_config_file().with_name("variants.json")


def _read() -> _Stored:
    try:
        return _Stored.model_validate_json(_place().read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return _Stored()
    except (OSError, UnicodeError, ValidationError):
        raise BadInput(
            f"{_place()} says which variant each of your files is, but it is damaged, closed to "
            "this user, or from a newer release. Mend it, or remove it."
        ) from None


def _real(file: Path) -> str:
    return os.fsencode(os.path.realpath(file)).decode(errors="replace")
