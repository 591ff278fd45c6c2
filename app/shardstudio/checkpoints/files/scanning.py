"""Walks a folder of models, and remembers what each file is, so that a header is read once."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from shardstudio import drafts
from shardstudio.checkpoints.files.headers import read_metadata
from shardstudio.checkpoints.files.kinds import identify, identify_file
from shardstudio.checkpoints.hub.sources import Version, folder_source, version_of
from shardstudio.errors import StudioError
from shardstudio.families import titles
from shardstudio.requests.tasks import WEIGHT_SUFFIXES
from shardstudio.settings import cache_dir

MAX_DEPTH = 8
SUFFIXES = (*WEIGHT_SUFFIXES, ".ckpt", ".pt", ".pth", ".bin")  # the last only as upscalers
# Only a worker can open an upscaler, so it is told by its folder, as ComfyUI and Forge name those.
_UPSCALER_FOLDERS = {"upscale_models", "ESRGAN", "RealESRGAN", "SwinIR", "DAT", "HAT", "ScuNET"}
_OTHER_EDITION = re.compile(r"diffusion_pytorch_model_\w+\.safetensors")
_WEIGHTS_OF_A_FOLDER = ("diffusion_pytorch_model.", "model.")


@dataclass(frozen=True)
class Found:
    name: str  # below the folder
    path: str
    version: Version | None  # None for a folder or a broken link, which are not remembered


@dataclass(frozen=True)
class Verdict:
    kinds: tuple[str, ...] = ()
    families: tuple[str, ...] = ()
    refusal: str = ""  # if it has no kinds
    alias: str = ""  # a LoRA's name in training, which Automatic1111 and Forge put in a tag


def walk(folder: Path) -> Iterator[Found]:
    for found in _walk(str(folder.absolute()), "", ()):
        yield replace(found, name=os.fsencode(found.name).decode(errors="replace"))


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[Found]:
    real = os.path.realpath(folder)
    if real in above or len(above) >= MAX_DEPTH:  # a link may lead back up
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield Found(prefix.rstrip("/") or ".", folder, None)
        return
    if above and _is_one_model(folder, [entry.name for entry in entries]):
        yield Found(prefix.rstrip("/"), folder, None)
        entries = _other_editions(folder, entries)
    for entry in (entry for entry in entries if not entry.name.startswith(".")):
        name = prefix + entry.name
        try:
            if entry.is_dir():
                yield from _walk(entry.path, f"{name}/", (*above, real))
            elif name.lower().endswith(SUFFIXES) and (entry.is_file() or entry.is_symlink()):
                yield Found(name, entry.path, version_of(entry.stat()))
        except OSError:
            yield Found(name, entry.path, None)


def _is_one_model(folder: str, names: list[str]) -> bool:
    if "model_index.json" in names:
        return True
    if "config.json" not in names or not any(n.startswith(_WEIGHTS_OF_A_FOLDER) for n in names):
        return False
    return bool(_verdict(Path(folder)).kinds)


def _other_editions(folder: str, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    """A ControlNet's repository may hold further nets, as the SDXL Union's holds ProMax."""
    others = [entry for entry in entries if _OTHER_EDITION.fullmatch(entry.name)]
    return others if others and _verdict(Path(folder)).kinds == ("controlnet",) else []


def _verdict(path: Path) -> Verdict:
    try:
        if path.is_symlink() and not path.exists():
            return Verdict(refusal=f"{path.name} is a link to a file that is not there.")
        if path.is_dir():
            os.scandir(path).close()  # glob would pass over a folder that is closed to us
        identity = (
            identify(folder_source(path.name, path)) if path.is_dir() else identify_file(path)
        )
        notes = read_metadata(path) if "lora" in identity.kinds else {}
    except StudioError as error:
        return Verdict(refusal=str(error))
    except OSError as error:
        return Verdict(refusal=f"{path.name} cannot be read: {error.strerror}.")
    if not identity.kinds:
        return Verdict(refusal=f"{path.name} is no model of {titles()}, nor a part of one.")
    return Verdict(*identity, alias=notes.get("ss_output_name", ""))


def _verdict_in_place(found: Found) -> Verdict:
    path = Path(found.path)
    # From the models folder down, and none above it.
    folders = set(path.parent.parts[-1 - found.name.count("/") :])
    verdict = _verdict(path)
    is_weights = found.version and path.suffix.lower() != ".gguf"
    if is_weights and folders & _UPSCALER_FOLDERS and not verdict.kinds:
        return Verdict(("upscaler",))
    return verdict


_FILE = TypeAdapter(tuple[str, dict[str, tuple[Version, Verdict]]])


class Verdicts:
    """By path. They are kept in the cache folder."""

    def __init__(self) -> None:
        self._file, self._known = cache_dir() / "models.json", {}
        self._is_changed = False
        with contextlib.suppress(OSError, ValidationError):
            rules, known = _FILE.validate_json(self._file.read_bytes())
            self._known = known if rules == _rules() else {}

    def known(self, found: Found) -> Verdict | None:
        version, verdict = self._known.get(found.path, (None, None))
        return verdict if found.version == version else None

    def read(self, found: Found) -> Verdict:
        if "\ufffd" in found.name and not found.path.isprintable():
            return Verdict(refusal=f"{found.name} has a name that is not UTF-8. Rename it.")
        verdict = self.known(found) or _verdict_in_place(found)
        # A name that is not UTF-8 cannot be written as JSON.
        if found.version and not self.known(found) and found.path.isprintable():
            self._known[found.path], self._is_changed = (found.version, verdict), True
        return verdict

    def forget_others(self, folders: Iterable[Path], present: Iterable[Found]) -> None:
        inside = tuple(f"{folder.absolute()}{os.sep}" for folder in folders)
        for path in self._known.keys() - {found.path for found in present}:
            if path.startswith(inside):
                del self._known[path]
                self._is_changed = True

    def save(self) -> None:
        if not self._is_changed:
            return
        self._is_changed = False
        # If this fails, the headers are read again at the next start.
        with contextlib.suppress(OSError), drafts.replacing(self._file) as draft:
            draft.write_bytes(_FILE.dump_json((_rules(), dict(self._known))))


@functools.cache
def _rules() -> str:
    """Stands for the code that gave the verdicts, since an upgrade may load more kinds of file."""
    package, folders = Path(__file__).parents[2], ("checkpoints", "families", "models")
    files = sorted(file for name in folders for file in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
