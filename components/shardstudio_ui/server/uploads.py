"""How much each visitor may have uploaded. A job has its own copies, so old uploads can go."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardstudio.engine import OWNER
from shardstudio.errors import BadInput
from shardstudio.units import MIB, memory_text
from shardstudio_ui.server.files import Files, no_room

_SPARED_SECONDS = 600  # a form may still need it
_LEAST_BYTES = 64 * 2**10  # so that tiny files count too
_NEW_SHARES = 2  # of one visitor's quota, for all new visitors together


class _Upload(NamedTuple):
    visitor: str
    is_new: bool
    size_bytes: int
    time: float


class Uploads:
    """It is used from the event loop alone."""

    def __init__(self, files: Files, quota_bytes: int, is_new: Callable[[str], bool]) -> None:
        self._files, self._quota_bytes, self._is_new = files, quota_bytes, is_new
        self._kept: dict[tuple[str, str], _Upload] = {}  # by visitor and path, oldest first
        self._arriving: list[_Upload] = []

    @contextlib.contextmanager
    def receiving(self, visitor: str, size_bytes: int) -> Iterator[None]:
        """Raises BadInput over a quota, and StudioError if the disk has no room."""
        upload = _Upload(visitor, self._is_new(visitor), size_bytes, time.monotonic())
        if visitor != OWNER:
            self._make_room(upload, lambda other: other.visitor == visitor, 1, "Your uploads")
        if upload.is_new:
            self._make_room(
                upload, lambda other: other.is_new, _NEW_SHARES, "New visitors' uploads"
            )
        if shutil.disk_usage(self._files.root).free < size_bytes + MIB // 16:
            raise no_room("The upload")
        self._arriving.append(upload)
        try:
            yield
        finally:
            self._arriving.remove(upload)

    def received(self, visitor: str, path: str) -> None:
        self._files.uploaded(visitor, path)
        if visitor != OWNER:
            size_bytes = _LEAST_BYTES
            with contextlib.suppress(OSError):
                size_bytes = max(size_bytes, Path(path).stat().st_size)
            self._kept.pop((visitor, path), None)
            upload = _Upload(visitor, self._is_new(visitor), size_bytes, time.monotonic())
            self._kept[visitor, path] = upload

    def _make_room(
        self, upload: _Upload, counts: Callable[[_Upload], bool], shares: int, whose: str
    ) -> None:
        quota_bytes = shares * self._quota_bytes
        if upload.size_bytes > quota_bytes:
            raise BadInput(
                f"Uploads are limited to {memory_text(quota_bytes)} at once. Send fewer."
            )
        kept = {key: other for key, other in self._kept.items() if counts(other)}
        counted = upload, *kept.values(), *filter(counts, self._arriving)
        excess = sum(other.size_bytes for other in counted) - quota_bytes
        for (visitor, path), other in kept.items():
            if excess <= 0 or upload.time - other.time < _SPARED_SECONDS:
                break
            excess -= other.size_bytes
            del self._kept[visitor, path]
            self._files.withdraw(visitor, Path(path))
        if excess > 0:
            raise BadInput(
                f"{whose} are at their limit of {memory_text(quota_bytes)}. Try again in "
                f"{_SPARED_SECONDS // 60} minutes."
            )
