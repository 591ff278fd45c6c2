"""The registry of the families. docs/architecture.md says how to add one."""

import importlib

from shardstudio.models.family import Family

_FOLDERS = (
    "flux",
    "sdxl",
    "klein",
    "krea",
    "qwen21",
    "qwen",
    "z_image",
)
FAMILIES: tuple[Family, ...] = tuple(
    importlib.import_module(f"{__name__}.{name}.family").FAMILY for name in _FOLDERS
)
NETWORK_CLASSES = {
    own.name: own for family in FAMILIES for listed in family.classes.values() for own in listed
}

__all__ = ["FAMILIES", "NETWORK_CLASSES", "Family", "family_of", "titles"]


def family_of(kind: str) -> Family | None:
    """None for a kind that is a part of a model, such as a VAE or a LoRA."""
    return next((family for family in FAMILIES if kind in family.kinds), None)


def titles(families: tuple[Family, ...] = FAMILIES) -> str:
    """For a message, as "FLUX.1, SDXL or FLUX.2 klein"."""
    *others, last = [family.full_title for family in families] or ["other"]
    return f"{', '.join(others)} or {last}" if others else last
