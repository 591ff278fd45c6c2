"""Fingerprints of the model files that made a picture, since many files share a name."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from shardstudio.checkpoints.files.versions import fingerprint_of
from shardstudio.checkpoints.hub.sources import local_path
from shardstudio.errors import StudioError
from shardstudio.imaging.metadata.png_record import Record
from shardstudio.pipelines.records.request_records import table
from shardstudio.requests.tasks import Request

_DIGITS = 16


def record_of(
    request: Request, copies: Mapping[str, Path], public_name: Callable[[str], str]
) -> list[Record]:
    """A LoRA is read from the job's copy, as its trainer may have overwritten the file."""
    files = []
    for reference, _ in _models_in(request):
        if fingerprint := _fingerprint(str(copies.get(reference, reference))):
            files.append({"name": public_name(reference), "fingerprint": fingerprint})
    return files


def replaced(
    record: Record, request: Request, locate: Callable[[str, str], str]
) -> dict[str, str | None]:
    """The names that now mean another file, each with its kind. ``locate`` takes both."""
    files = table(record, "run").get("files")
    recorded = [file for file in files if isinstance(file, dict)] if isinstance(files, list) else []
    found = {}
    for name, kind in _models_in(request):
        before = [file.get("fingerprint") for file in recorded if file.get("name") == name]
        with contextlib.suppress(StudioError):  # the job says why a name means no single file
            now = before and _fingerprint(locate(name, kind or request.kind))
            if now and any(now != fingerprint for fingerprint in before):
                found[name] = kind
    return found


def _models_in(request: Request) -> list[tuple[str, str | None]]:
    """Each with its kind, which is None for the model itself."""
    found = []

    def collect(name: str | None, kind: str | None) -> str:
        found.append((name or "", kind))
        return name or ""

    request.with_models(collect)
    return found


def _fingerprint(reference: str) -> str | None:
    """None for a folder, a Hub id, or a file that has gone."""
    if not os.path.isfile(path := local_path(reference)):  # noqa: PTH113
        return None
    with contextlib.suppress(StudioError):
        return fingerprint_of(path)[:_DIGITS]
    return None
