"""The families of models. docs/architecture.md says how to add one."""

from shardstudio.families.flux.family import Flux
from shardstudio.families.klein.family import Flux2
from shardstudio.families.sdxl.family import Sdxl
from shardstudio.models.family import Family

FLUX, SDXL, FLUX2 = Flux(), Sdxl(), Flux2()
FAMILIES: tuple[Family, ...] = (FLUX, SDXL, FLUX2)

__all__ = ["FAMILIES", "FLUX", "FLUX2", "SDXL", "Family", "family_of"]


def family_of(kind: str) -> Family | None:
    """None for a kind that is a part of a model, such as a VAE or a LoRA."""
    return next((family for family in FAMILIES if kind in family.kinds), None)
