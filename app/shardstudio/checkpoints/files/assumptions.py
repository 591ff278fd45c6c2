"""Which variant a single file is taken as, where several have the same shapes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardstudio.checkpoints.files.corrections import corrected_variant, remember
from shardstudio.errors import BadInput, ModelError
from shardstudio.families import family_of
from shardstudio.models.family import Variant
from shardstudio.models.shapes import Config

# What diffusers and the Hub's cache call the file and the folders of any model.
_UNTELLING = re.compile(r"(diffusion_pytorch_)?model\..*|transformer|snapshots|[0-9a-f]{40}")


@dataclass(frozen=True)
class Assumption:
    file: Path
    variants: tuple[Variant, ...]
    taken: Variant
    ground: str  # follows "is taken as ...,"
    is_confirmed: bool = False  # by the user

    @property
    def statement(self) -> str:
        return f"{self.file.name} is taken as {self.taken.title}, {self.ground}."

    @property
    def remedy(self) -> str:
        others = " or ".join(f"--variant {v.name}" for v in self.variants if v != self.taken)
        return f"If that is wrong, correct it once: with {others}, or below Model in the page."

    def correct(self, name: object) -> None:
        remember(self.file, _named(name, self.variants, self.file).name)

    def check(self, wanted: Sequence[str]) -> None:
        """Raises ModelError if that variant cannot serve as one of the wanted kinds."""
        if self.taken.refusal:
            raise ModelError(f"{self.statement} {self.taken.refusal} {self.remedy}")
        if not _serves(self.taken, wanted):
            raise ModelError(f"{self.statement} That model cannot do this job. {self.remedy}")


def assume(
    file: Path,
    variants: tuple[Variant, ...],
    wanted: Sequence[str],
    asked: str | None,
    base_options: Callable[[], Config],
) -> Assumption:
    """``asked`` names a variant for one job."""
    own = _of_file(file, variants, wanted, base_options)
    if asked and asked.lower() != own.taken.name:
        return Assumption(file, variants, _named(asked, variants, file), "for these settings only")
    return own


def _of_file(
    file: Path,
    variants: tuple[Variant, ...],
    wanted: Sequence[str],
    base_options: Callable[[], Config],
) -> Assumption:
    def taken(variant: Variant, ground: str, is_confirmed: bool = False) -> Assumption:
        return Assumption(file, variants, variant, ground, is_confirmed)

    usual, corrected = variants[-1], corrected_variant(file)
    for variant in variants:
        if variant.name == corrected:
            return taken(variant, "as it was set", is_confirmed=True)
    names = reversed(file.absolute().parts)
    name = next(name for name in names if not _UNTELLING.fullmatch(name))
    for variant in variants:
        if re.search(variant.in_name, name):
            return taken(variant, "by its name" if name == file.name else "by its folder's name")
    for variant in variants:
        if variant.options and variant.options.items() <= base_options().items():
            return taken(variant, "like its base")
    serving = (variant for variant in reversed(variants) if _serves(variant, wanted))
    return taken(next(serving, usual), "though neither its shapes nor its name tell")


def _named(name: object, variants: Sequence[Variant], file: Path) -> Variant:
    if variant := next((own for own in variants if own.name == str(name).lower()), None):
        return variant
    names = ", ".join(variant.name for variant in variants)
    raise BadInput(f"{file.name} cannot be that variant. Choose from {names}.")


def _serves(variant: Variant, wanted: Sequence[str]) -> bool:
    family = family_of(variant.kind)
    assert family is not None
    return variant.kind in wanted or family.also_serves_as.get(variant.kind) in wanted
