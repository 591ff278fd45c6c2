"""A job works from copies of its LoRAs, as a trainer may write the files again at any moment."""

import hashlib
import shutil
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from shardstudio import drafts
from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.files.versions import version_of
from shardstudio.checkpoints.loras.keys import peft_config
from shardstudio.errors import BadInput
from shardstudio.store import Store


class LoraCopies:
    """One version of a file always gets the same path, so a worker that has it loads nothing."""

    def __init__(self, store: Store) -> None:
        self._store, self.folder = store, store.root / "loras"
        self._users: Counter[Path] = Counter()
        self._copying, self._counting = threading.Lock(), threading.Lock()

    def take(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """Each file's copy, by the same key."""
        taken: dict[str, Path] = {}
        try:
            for key, file in files.items():
                taken[key] = self._take(file)
        except OSError as error:
            self.release(taken.values())
            if not file.exists():
                raise BadInput(f"LoRA {file.name} is no longer there. Put it back.") from None
            raise self._store.space_error(f"LoRA {file.name}", error) from None
        except BaseException:
            self.release(taken.values())
            raise
        return taken

    def hold(self, copies: Iterable[Path]) -> None:
        """Those that were taken before a restart."""
        with self._counting:
            self._users.update(copies)

    def release(self, copies: Iterable[Path]) -> None:
        with self._counting:
            for path in copies:
                self._users[path] -= 1
                if not self._users[path]:
                    del self._users[path]
                    shutil.rmtree(path.parent, ignore_errors=True)

    def remove_unused(self) -> None:
        """A server that was killed leaves some behind, and perhaps not whole."""
        with self._copying, self._counting:
            for folder in set(self.folder.glob("*")) - {copy.parent for copy in self._users}:
                shutil.rmtree(folder, ignore_errors=True)

    def _take(self, source: Path) -> Path:
        with self._copying:
            version = _version(source)
            copy = self.folder / version / source.name
            with self._counting:
                self._users[copy] += 1
            try:
                # A power cut may have cut an earlier copy short.
                if not copy.exists() or copy.stat().st_size != source.stat().st_size:
                    for file in filter(None, (peft_config(source), source)):
                        with drafts.replacing(copy.with_name(file.name)) as draft:
                            shutil.copyfile(file, draft)
                    if _version(source) != version:
                        raise BadInput(f"LoRA {source.name} is being written. Try again shortly.")
                    read_shapes(copy)
            except BaseException:
                self.release([copy])
                raise
        return copy


def _version(path: Path) -> str:
    identity = path, [version_of(file.stat()) for file in (path, peft_config(path)) if file]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
