"""A job works from copies of its LoRAs, as a trainer may write the files again at any moment."""

import hashlib
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from app.checkpoints.headers import read_shapes
from app.checkpoints.loras.keys import peft_config
from app.errors import BadInput, StudioError


class LoraCopies:
    """One version of a file always gets the same path, so a worker that has it loads nothing."""

    def __init__(self) -> None:
        self._folder: Path | None = None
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
            raise StudioError(
                f"LoRA {file.name} could not be copied to the temporary folder: "
                f"{error.strerror}. Free some space there, or point TMPDIR elsewhere."
            ) from None
        except BaseException:
            self.release(taken.values())
            raise
        return taken

    def release(self, copies: Iterable[Path]) -> None:
        with self._counting:
            for path in copies:
                self._users[path] -= 1
                if not self._users[path]:
                    del self._users[path]
                    shutil.rmtree(path.parent, ignore_errors=True)

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _take(self, source: Path) -> Path:
        with self._copying:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="shardstudio-loras-"))
            version = _version(source)
            copy = self._folder / version / source.name
            with self._counting:
                self._users[copy] += 1
            try:
                if not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, copy)
                    if config := peft_config(source):
                        shutil.copyfile(config, copy.with_name(config.name))
                    if _version(source) != version:
                        raise BadInput(f"LoRA {source.name} is being written. Try again shortly.")
                    read_shapes(copy)
            except BaseException:
                self.release([copy])
                raise
        return copy


def _version(path: Path) -> str:
    found = [file.stat() for file in (path, peft_config(path)) if file]
    identity = path, [(f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in found]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
