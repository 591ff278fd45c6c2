"""The models that can be chosen by name: the catalog's, and those under ``--models-dir``."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from app import catalog
from app.checkpoints.headers import read_shapes
from app.checkpoints.kinds import kinds_of, kinds_of_file
from app.checkpoints.sources import folder_source, local_path, open_source
from app.errors import StudioError
from app.settings import Settings

_MAX_DEPTH = 4


@dataclass(frozen=True)
class Choice:
    name: str  # safe to show and to store: never an absolute path
    kinds: tuple[str, ...]  # that it may be
    title: str
    reference: str


class Library:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.choices: list[Choice] = []
        self.scan()

    def scan(self) -> None:
        settings = self._settings
        entries = [e for e in catalog.CATALOG.values() if e.demo == settings.demo]
        choices = [Choice(e.name, (e.kind,), e.title, e.name) for e in entries]
        if folder := settings.models_dir:
            for path, kinds in _local_models(folder, _MAX_DEPTH):
                name = path.relative_to(folder).as_posix()
                name = f"./{name}" if catalog.find(name) else name
                choices.append(Choice(name, kinds, name, str(path.absolute())))
        for reference in settings.offer:
            if reference not in (choice.name for choice in choices):
                choices.append(_offered(reference))
        self.choices = choices

    def of_kind(self, *kinds: str, owner: bool = True) -> list[Choice]:
        """In the order of ``kinds``. Visitors get what ``--offer`` names, or else all of them."""
        offer = set(() if owner else self._settings.offer)
        offered = [c for c in self.choices if not offer or {c.name, c.reference} & offer]
        return list(dict.fromkeys(c for kind in kinds for c in offered if kind in c.kinds))

    def reference(self, name: str) -> str:
        return next((choice.reference for choice in self.choices if choice.name == name), name)

    def public_name(self, reference: str) -> str:
        """What to call a model in a PNG or a message: no local path."""
        for choice in self.choices:
            if reference in (choice.reference, choice.name):
                return choice.name
        path = local_path(reference)
        return path.resolve().name if path.is_absolute() or path.exists() else reference


def _local_models(folder: Path, depth: int) -> Iterator[tuple[Path, tuple[str, ...]]]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return
    for path in paths:
        try:
            if path.suffix == ".safetensors" and path.is_file():
                kinds = kinds_of_file(read_shapes(path))
            else:
                kinds = kinds_of(folder_source(path.name, path)) if path.is_dir() else ()
        except (StudioError, OSError):
            continue  # one damaged file must not hide the rest
        if kinds:
            yield path, kinds
        elif depth > 1 and path.is_dir() and not (path / "model_index.json").exists():
            yield from _local_models(path, depth - 1)


def _offered(reference: str) -> Choice:
    if entry := catalog.find(reference):
        return Choice(entry.name, (entry.kind,), entry.title, reference)
    source = open_source(reference)
    if not (kinds := kinds_of(source)):
        raise StudioError(f"--offer: {source.name} is not a model that Shard Studio can load.")
    return Choice(source.name, kinds, source.name, reference)
