"""Thumbnails on the disk. They can always be made again."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

from shardstudio import drafts

_KEPT_DAYS = 30


class Thumbnails:
    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, picture: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            return self._path(picture).read_bytes()
        return None

    def keep(self, picture: Path, data: bytes) -> None:
        with contextlib.suppress(OSError), drafts.replacing(self._path(picture)) as draft:
            draft.write_bytes(data)

    def remove(self, picture: Path) -> None:
        """Before the picture itself."""
        with contextlib.suppress(OSError):
            self._path(picture).unlink()

    def prune(self) -> None:
        for path in self._root.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _KEPT_DAYS * 86400:
                    path.unlink()

    def _path(self, picture: Path) -> Path:
        found = picture.stat()
        identity = os.fsencode(f"{picture} {found.st_size} {found.st_mtime_ns}")
        return self._root / f"{hashlib.sha256(identity).hexdigest()[:32]}.webp"
