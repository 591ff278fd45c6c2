"""The pictures of a form. They are stored as a job's inputs are, and so outlast a restart."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cachetools import LRUCache
from pydantic import BaseModel, Field

from shardstudio import drafts
from shardstudio.engine import Engine
from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io import views
from shardstudio.imaging.io.reading import MAX_SIDE
from shardstudio_ui.files import Files

_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class StoredFile(BaseModel):
    """As the browser names it."""

    digest: str
    name: str


class StoredPicture(StoredFile):
    width: _Side
    height: _Side


class StoredPictures:
    def __init__(self, engine: Engine, files: Files) -> None:
        self._store, self._pool, self._files = engine.store, engine.pool, files
        self._sizes: LRUCache[str, Size] = LRUCache(1024)  # by digest
        self._lock = threading.Lock()

    def add_file(self, visitor: str, path: Path) -> StoredFile:
        """Without a look inside."""
        try:
            copy = self._store.inputs.take(visitor, path)
        except FileNotFoundError:
            raise BadInput(f"'{path.name}' is no longer there.") from None
        except OSError as error:
            raise self._store.space_error(f"'{path.name}'", error) from None
        self._store.inputs.release([copy])
        return StoredFile(digest=copy.parent.name, name=copy.name)

    def add(self, visitor: str, path: Path, role: str = "image") -> StoredPicture:
        """Raises BadInput for what a job could not read."""
        self._pool.size(path, role)
        file = self.add_file(visitor, path)
        width, height = self.size(visitor, self.path(visitor, file), role)
        return StoredPicture(**file.model_dump(), width=width, height=height)

    def path(self, visitor: str, file: Any) -> Path:
        """``file`` has a digest and a name."""
        found = self._store.inputs.find(visitor, file.digest, file.name)
        if found is None:
            raise BadInput(f"'{file.name}' is no longer stored. Add it again.")
        return found

    def size(self, visitor: str, path: Path, role: str = "image") -> Size:
        """Of the upright picture."""
        with self._lock:
            size = self._sizes.get(path.parent.name)
        return size or self._make_screen_copy(visitor, path, role)

    def screen_copy(self, visitor: str, path: Path) -> Path:
        if not (copy := self._files.view_of(visitor, path, "webp")).exists():
            self._make_screen_copy(visitor, path)
        return copy

    def full_copy(self, visitor: str, path: Path) -> Path:
        if not (copy := self._files.view_of(visitor, path, "png")).exists():
            self._make(visitor, copy, views.full_copy, path)
        return copy

    def _make_screen_copy(self, visitor: str, path: Path, role: str = "image") -> Size:
        size = self._make(
            visitor, self._files.view_of(visitor, path, "webp"), views.screen_copy, path, role
        )
        with self._lock:
            self._sizes[path.parent.name] = size
        return size

    def _make(
        self, visitor: str, copy: Path, write: Callable[..., Any], path: Path, *more: Any
    ) -> Any:
        with self._files.draft(visitor) as draft:
            answer = self._pool.read(write, path, draft, *more)
            drafts.commit(draft, copy)
        return answer
