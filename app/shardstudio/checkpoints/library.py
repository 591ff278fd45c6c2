"""The models that can be chosen by name: the catalog's, and those under ``--models-dir``."""

import functools
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.files import scanning
from shardstudio.checkpoints.files.kinds import Identity, identify
from shardstudio.checkpoints.files.scanning import Found, Verdict
from shardstudio.checkpoints.hub import hub_loras
from shardstudio.checkpoints.hub.sources import local_path, open_source
from shardstudio.checkpoints.loras.matching import lora_families
from shardstudio.checkpoints.resolve import PARTS, Selection, unchecked
from shardstudio.checkpoints.stack import Stack
from shardstudio.errors import ModelError, StudioError
from shardstudio.families import family_of
from shardstudio.models.names import AS_PUBLISHED
from shardstudio.settings import Settings

# Of the files that are new, the largest. So the models are listed at once, and the LoRAs follow.
_READ_AT_ONCE = 200
_BATCH = 250
_MOST_CANDIDATES = 5
Check = Callable[[Stack], object]  # raises ModelError if one of its files lacks a weight

# What the published files are called. A fine-tune has the same shapes, but gives other pictures.
_USUAL = re.compile(
    r"ae\b|flux.*vae|sdxl.?vae|clip.[lg]\.|t5.?xxl|t5.v1.1.xxl|qwen.image.(2.1.)?vae"
    rf"|qwen.?(3|2.5).?(vl.?)?\db(.instruct)?{AS_PUBLISHED}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Choice:
    name: str  # safe to show and to store: never an absolute path
    kinds: tuple[str, ...]  # that it may be
    title: str
    reference: str
    families: tuple[str, ...] = ()  # that a part or a LoRA may serve; none if that is not known
    alias: str = ""

    def suits(self, family: str | None) -> bool:
        return not (family and self.families) or family in self.families

    def ends_with(self, name: str) -> bool:
        """In any case, with either slash, and with its own extension or none."""
        ours, theirs = (f"/{text}".replace("\\", "/").lower() for text in (self.name, name))
        return ours.endswith(theirs) or ours.rpartition(".")[0].endswith(theirs)


class Lookup(NamedTuple):
    choice: Choice | None
    is_guess: bool = False  # another file is as likely, or the name has another folder
    refusal: str = ""  # for the owner, why the file of that name cannot be used
    unsuited: Choice | None = None  # that file, whether it is of another kind or of none
    rivals: tuple[Choice, ...] = ()  # the other files that are as likely as ``choice``

    @property
    def candidates(self) -> str:
        """For a message."""
        names = [choice.name for choice in (self.choice, *self.rivals) if choice]
        listed, more = ", ".join(names[:_MOST_CANDIDATES]), len(names) - _MOST_CANDIDATES
        return f"{listed} and {more} more" if more > 0 else listed


class Library:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._verdicts = settings, scanning.Verdicts()
        self._lock = threading.RLock()
        self._found: dict[str, Found] = {}  # by name, as are the next
        self._read: dict[str, Verdict] = {}
        self._offered: list[Choice] = []
        self._offer: list[str] = []  # with the files of the folders by their names here
        self.choices: list[Choice] = []
        self.scan()
        listed = {choice.name for choice in self.choices}
        self._offered = [_offered(name) for name in self._offer if name not in listed]
        self._list()

    def scan(self) -> None:
        """Looks at the folders anew. Many new files are left for ``read_all``."""
        found: dict[str, Found] = {}
        for number, folder in enumerate(self._settings.models_dir, 1):
            for own in scanning.walk(folder):
                # A name that is taken gets its folder's before it.
                names = (f"{start}{own.name}" for start in ("", f"{folder.name}/", f"{number}/"))
                name = next((name for name in names if name not in found), own.name)
                name = f"./{name}" if catalog.find(name) else name
                found.setdefault(name, replace(own, name=name))
        with self._lock:
            self._verdicts.forget_others(self._settings.models_dir, found.values())
            known = {name: self._verdicts.known(own) for name, own in found.items()}
            self._found, self._read = found, {n: v for n, v in known.items() if v}
            files = sorted((f for f in self._unread() if f.version), key=lambda f: f.version or ())
            self._offer = [self._name_here(reference) for reference in self._settings.offer]
            first = [f for f in self._unread() if not f.version or f.name in self._offer]
            self._take([*first, *files[-_READ_AT_ONCE:]])

    def read_all(self) -> None:
        while unread := self._unread():
            self._take(unread[:_BATCH])

    @property
    def unread_count(self) -> int:
        return len(self._unread())

    @property
    def unusable(self) -> dict[str, str]:
        """By name, the files under ``--models-dir`` that cannot be used, with the reason."""
        with self._lock:
            return {name: v.refusal for name, v in sorted(self._read.items()) if not v.kinds}

    @property
    def own(self) -> list[Choice]:
        """Those under ``--models-dir``."""
        return [choice for choice in self.choices if choice.name in self._found]

    def of_kind(self, *kinds: str, owner: bool = True) -> list[Choice]:
        """In the order of ``kinds``. Visitors get what ``--offer`` names, or else all of them."""
        offer = set(() if owner else self._offer)
        offered = [c for c in self.choices if not offer or {c.name, c.reference} & offer]
        return list({c.name: c for kind in kinds for c in offered if kind in c.kinds}.values())

    def named(
        self, name: str, kinds: Sequence[str], family: str | None = None, *, owner: bool
    ) -> Lookup:
        """By what another tool calls it: with fewer folders or more, and perhaps no extension."""
        if unread := [found for found in self._unread() if _is_alike(found.name, name)]:
            self._take(unread)
        listed = self.of_kind(*kinds, owner=owner)
        alike = [c for c in listed if _is_alike(c.name, name)]
        found = _closest(name, alike or [c for c in listed if name and c.alias == name], family)
        return self._unsuited(name) if owner and not found.choice else found

    def refresh(self, owner: bool) -> None:
        """Before a name is looked up, since files come and go. A visitor causes no scan."""
        if owner:
            self.scan()

    def lone_files(self, component: str) -> list[Path]:
        self.read_all()
        return [Path(choice.reference) for choice in self.own if component in choice.kinds]

    def reference(self, name: str) -> str:
        """A file that cannot be used has one too, so that choosing it gives the true reason."""
        if found := self._found.get(name):
            return found.path
        return next((choice.reference for choice in self.choices if choice.name == name), name)

    def public_name(self, reference: str) -> str:
        """What to call a model in a PNG or a message: no local path."""
        for choice in self.choices:
            if reference in (choice.reference, choice.name):
                return choice.name
        if name := next((f.name for f in self._found.values() if f.path == reference), None):
            return name
        path = local_path(reference)
        return path.resolve().name if path.is_absolute() or os.path.lexists(path) else reference

    def _unsuited(self, name: str) -> Lookup:
        alike = [Choice(n, (), n, f.path) for n, f in self._found.items() if _is_alike(n, name)]
        if (file := _closest(name, alike, None).choice) is None:
            return Lookup(None)
        return Lookup(None, refusal=self._read.get(file.name, Verdict()).refusal, unsuited=file)

    def _name_here(self, reference: str) -> str:
        """A file of the folders may be given by its path, or by the end of its name."""
        if catalog.find(reference) or reference in self._found:
            return reference
        if os.path.lexists(path := local_path(reference)):
            same = (n for n, found in self._found.items() if found.path == str(path.absolute()))
        else:
            same = (name for name in self._found if name.endswith(f"/{reference}"))
        return next(same, reference)

    def _unread(self) -> list[Found]:
        with self._lock:
            return [found for name, found in self._found.items() if name not in self._read]

    def _take(self, unread: Iterable[Found]) -> None:
        verdicts = [(found, self._verdicts.read(found)) for found in unread]
        with self._lock:
            self._read |= {f.name: v for f, v in verdicts if self._found.get(f.name) == f}
            self._verdicts.save()
            self._list()

    def _list(self) -> None:
        entries = (e for e in catalog.CATALOG.values() if e.demo == self._settings.demo)
        choices = [_of_the_catalog(entry, entry.name) for entry in entries]
        for name, found in self._found.items():
            if (verdict := self._read.get(name)) and verdict.kinds:
                choice = Choice(name, verdict.kinds, name, found.path, verdict.families)
                choices.append(replace(choice, alias=verdict.alias))
        self.choices = [*choices, *self._offered]


def _closest(name: str, alike: Sequence[Choice], family: str | None) -> Lookup:
    def folders_agree(choice: Choice) -> list[bool]:
        pairs = zip(_words(choice.name)[-2::-1], _words(name)[-2::-1], strict=False)
        return [ours == theirs for ours, theirs in pairs]

    def rank(choice: Choice) -> tuple[int, bool, bool, bool]:
        agreement, is_end = sum(folders_agree(choice)), choice.name.endswith(name)
        return agreement, choice.suits(family), choice.name == name, is_end

    if (best := max(alike, key=rank, default=None)) is None:
        return Lookup(None)
    # Two tools' folders often have links to one file.
    target = os.path.realpath(best.reference)
    rivals = tuple(
        choice
        for choice in alike
        if rank(choice) == rank(best) and os.path.realpath(choice.reference) != target
    )
    return Lookup(best, bool(rivals) or not all(folders_agree(best)), rivals=rivals)


def _is_alike(name: str, other: str) -> bool:
    return _words(name)[-1:] == _words(other)[-1:]


@functools.lru_cache(maxsize=2**15)
def _words(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.replace("\\", "/").lower())
    return (*path.parts[:-1], path.stem) if path.suffix in scanning.SUFFIXES else path.parts


def _of_the_catalog(entry: catalog.Entry, reference: str) -> Choice:
    families = (entry.family,) if entry.family and not family_of(entry.kind) else ()
    return Choice(entry.name, (entry.kind,), entry.title, reference, families)


def _offered(reference: str) -> Choice:
    if entry := catalog.find(reference):
        return _of_the_catalog(entry, reference)
    is_hub_id = hub_loras.is_hub_id(reference)
    name, identity = reference, Identity()
    if not (is_hub_id and reference.count("/") > 1):  # which names one file of a repository
        source = open_source(reference)
        name, identity = source.name, identify(source)
    if is_hub_id and not identity.kinds:
        identity = Identity(("lora",), lora_families(name, hub_loras.lora_shapes(reference)))
    if not identity.kinds:
        raise StudioError(f"--offer: {name} is not a model that Shard Studio can load.")
    return Choice(name, identity.kinds, name, reference, identity.families)


def found_parts(
    selection: Selection, files_of: Callable[[str], Sequence[Path]], check: Check
) -> dict[str, Path]:
    """By component, the user's own files that have what a single-file model lacks.

    ``files_of`` lists the lone files that hold one. A file that would not load is passed over, as
    the user did not ask for it.
    """
    stack, found = unchecked(selection), {}
    if selection.base or not stack.networks[stack.denoiser].single_file:
        return {}
    for name in (name for name in PARTS if name in stack.networks):
        if name in selection.parts or not stack.networks[name].catalog_entry:
            continue
        lookalike = stack.family.lookalikes.get(name)
        for file in sorted(filter(Path.is_file, files_of(name)), key=_preference):
            if lookalike and re.search(lookalike, _telling_name(file), re.IGNORECASE):
                continue
            if _suits(selection.with_parts({name: str(file)}), name, check):
                found[name] = file
                break
    return found


def _telling_name(file: Path) -> str:
    """diffusers calls every VAE the same, so then its folder tells what it is."""
    return file.parent.name if file.name.startswith("diffusion_pytorch_model") else file.name


def _preference(file: Path) -> tuple[bool, int, str]:
    """Then the largest, which is the least quantised."""
    return not _USUAL.match(file.name), -file.stat().st_size, file.name


def _suits(selection: Selection, component: str, check: Check) -> bool:
    try:
        stack = unchecked(selection)
        if stack.networks[component].class_name == "AutoencoderTiny":  # it gives coarser pictures
            return False
        if stack.family.part_fault(component, stack.configs):
            return False
        check(replace(stack, networks={component: stack.networks[component]}))
    except ModelError:
        return False
    return True
