"""The files that the server holds, each for one visitor: how much may come, and what must go."""

import contextlib
import filecmp
import hashlib
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from shardstudio import drafts
from shardstudio.engine import OWNER
from shardstudio.errors import BadInput, StudioError
from shardstudio.removal import remove_file
from shardstudio.units import GIB, MIB, memory_text

_SWEEP_SECONDS = 300
_KEPT_SECONDS = 24 * 3600  # an open page still needs its uploads
_KEPT_BYTES = 10 * GIB
_SHOWN, _OF_SEVERAL = "shown-", "several"
_KEPT_FORMS = 2  # of one picture, and of zips
SPARED_SECONDS = 600  # a form may still need it
_LEAST_BYTES = 64 * 2**10  # so that tiny files count too
_NEW_SHARES = 2  # of one visitor's quota, for all new visitors together


def no_room(what: str, cause: str | None = "No space left on device") -> StudioError:
    return StudioError(
        f"{what} could not be written to the server's temporary folder: {cause}. Free some space "
        "there, or point TMPDIR elsewhere."
    )


def _is_same(one: Path, other: Path) -> bool:
    try:
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


class Files:
    """Gradio's cache. Gradio serves a file that is already in it from where it lies."""

    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="shardstudio-")).resolve()
        self._uploaders: dict[str, set[str]] = {}
        self._removing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_sweeping, daemon=True).start()

    def uploaded(self, visitor: str, path: str) -> None:
        self._uploaders.setdefault(os.path.realpath(path), set()).add(visitor)

    def may_read(self, visitor: str, path: str) -> bool:
        """The text alone must pass first. On Windows, resolving a path can log in to its host."""
        given = Path(path)
        if "\0" in path or ".." in given.parts or not self._is_own(visitor, given):
            return False
        try:
            return self._is_own(visitor, Path(os.path.realpath(given)))
        except ValueError:  # it cannot be encoded
            return False

    def withdraw(self, visitor: str, path: Path) -> None:
        """Removes an upload, unless another visitor has sent the same."""
        uploaders = self._uploaders.get(real := os.path.realpath(path), set())
        uploaders.discard(visitor)
        if not uploaders:
            self._uploaders.pop(real, None)
            remove_file(path)

    def publish(self, visitor: str, path: Path) -> str:
        """A copy that this visitor may fetch."""
        try:
            target = self._copy_of(visitor, path)
        except OSError:
            raise BadInput(f"'{path.name}' is no longer there.") from None
        try:
            os.utime(target)  # a copy that is handed out again counts as new
        except FileNotFoundError:
            with self.draft(visitor) as draft:
                shutil.copyfile(path, draft)
                with self._removing:
                    drafts.commit(draft, target)
        return str(target)

    def offer(self, visitor: str, draft: Path, name: str, original: Path | None) -> str:
        """Publishes a draft that was made of one picture, or of several. Only the latest stay."""
        mark = self._copy_of(visitor, original).parent.name if original else _OF_SEVERAL
        target = self._folder(visitor) / f"{mark}-{time.time_ns()}" / name
        with self._removing:
            drafts.commit(draft, target)
        for path in self._made_of(visitor, mark)[:-_KEPT_FORMS]:
            self._remove(path)
        return str(target)

    def remove_copies(self, visitor: str, originals: Sequence[Path]) -> None:
        """Of a result or a stored input that is about to be deleted, and what was made of it."""
        uploads = [Path(path) for path, who in self._uploaders.copy().items() if visitor in who]
        own = list(self._folder(visitor).rglob("*"))
        # Nothing says which pictures a zip or a control map is of. A page has those it shows.
        doomed = [*self._folder(visitor).glob(f"{_SHOWN}*"), *self._made_of(visitor, _OF_SEVERAL)]
        for original in originals:
            for upload in uploads:
                if _is_same(upload, original):
                    self.withdraw(visitor, upload)
            with contextlib.suppress(OSError):
                doomed += self._made_of(visitor, self._copy_of(visitor, original).parent.name)
            views = (self.view_of(visitor, original, suffix) for suffix in ("png", "webp"))
            doomed += [*views, *(path for path in own if _is_same(path, original))]
        for path in doomed:
            self._remove(path)

    def view_of(self, visitor: str, stored_input: Path, suffix: str) -> Path:
        """Where its copy for the browser belongs."""
        return self.root / f"{visitor}-{stored_input.parent.name}.{suffix}"

    def show(self, visitor: str, image: Image.Image) -> str:
        with self.draft(visitor, _SHOWN) as path:
            image.save(path, compress_level=1)
        return str(path)

    @contextlib.contextmanager
    def draft(self, visitor: str, prefix: str = "") -> Iterator[Path]:
        """A new PNG's path, for this visitor."""
        path = self._folder(visitor) / f"{prefix}{uuid.uuid4().hex}.png"
        try:
            with self._removing:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()  # a sweep removes empty folders
            yield path
        except Exception as error:
            with contextlib.suppress(OSError):
                path.unlink()
            if isinstance(error, OSError):
                raise no_room("A picture", error.strerror) from None
            raise

    def sweep(self) -> None:
        """Remove what is old, and then the oldest of what is too much."""
        found = []
        for folder, _, names in os.walk(self.root):  # a Path for each would take megabytes
            for path in (f"{folder}{os.sep}{name}" for name in names):
                with contextlib.suppress(OSError):
                    status = os.stat(path)  # noqa: PTH116
                    found.append((status.st_mtime, status.st_size, path))
        kept_bytes = 0
        for changed, size, path in sorted(found, reverse=True):
            kept_bytes += size
            if kept_bytes > _KEPT_BYTES or time.time() - changed > _KEPT_SECONDS:
                self._uploaders.pop(path, None)
                self._remove(Path(path))

    def close(self) -> None:
        self._closed.set()
        shutil.rmtree(self.root, ignore_errors=True)

    def _remove(self, path: Path) -> None:
        with self._removing, contextlib.suppress(OSError):
            remove_file(path)
            if path.parent != self.root:
                path.parent.rmdir()

    def _is_own(self, visitor: str, path: Path) -> bool:
        own = self.root if visitor == OWNER else self._folder(visitor)
        return path.is_relative_to(own) or visitor in self._uploaders.get(str(path), ())

    def _folder(self, visitor: str) -> Path:
        return self.root / "for" / visitor

    def _made_of(self, visitor: str, mark: str) -> list[Path]:
        """Oldest first."""
        return sorted(self._folder(visitor).glob(f"{mark}-*/*"))

    def _copy_of(self, visitor: str, path: Path) -> Path:
        """Two files may have one name, at once or one after the other."""
        found = path.stat()
        version = os.fsencode(f"{path} {found.st_size} {found.st_mtime_ns}")
        return self._folder(visitor) / hashlib.sha256(version).hexdigest()[:16] / path.name

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self.sweep()


class _Upload(NamedTuple):
    visitor: str
    is_new: bool
    size_bytes: int
    time: float


class Uploads:
    """Each visitor's quota. A job has its own copies, so old uploads can go.

    It is used from the event loop alone.
    """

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
            if excess <= 0 or upload.time - other.time < SPARED_SECONDS:
                break
            excess -= other.size_bytes
            del self._kept[visitor, path]
            self._files.withdraw(visitor, Path(path))
        if excess > 0:
            raise BadInput(
                f"{whose} are at their limit of {memory_text(quota_bytes)}. Try again in "
                f"{SPARED_SECONDS // 60} minutes."
            )
