"""The networks that a single file holds, told from its tensors' names and shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardstudio.families import FAMILIES
from shardstudio.models.network import NetworkClass
from shardstudio.models.shapes import DENOISER_PREFIX, Config, Shapes

_DENOISERS = [family.denoiser for family in FAMILIES]
# Each component with a class that it may have. Those of the denoisers come first.
_ROLES = dict.fromkeys(
    (component, own)
    for component in (*_DENOISERS, "text_encoder", "text_encoder_2", "vae")
    for family in FAMILIES
    for own in family.networks.get(component, ())
)


@dataclass(frozen=True)
class Held:
    component: str
    class_name: str
    prefix: str
    config: Config  # what its shapes tell


def networks_in(shapes: Shapes) -> list[Held]:
    """A ControlNet has a denoiser's layers, so it is looked for first."""
    controlnets = [("controlnet", own) for family in FAMILIES for own in family.controlnets]
    return _held(controlnets, shapes) or _held(_ROLES, shapes)


def _held(roles: Iterable[tuple[str, NetworkClass]], shapes: Shapes) -> list[Held]:
    return [
        Held(component, own.name, prefix, config)
        for component, own in roles
        for prefix, config in own.find(shapes)
    ]


def is_lone(held: Sequence[Held], shapes: Shapes) -> bool:
    """Whether the file is one network, and not the checkpoint of a denoiser that is not known."""
    if any(network.component == "controlnet" for network in held):
        return True
    has_denoiser = any(key.startswith(DENOISER_PREFIX) for key in shapes)
    return len({network.prefix for network in held}) == 1 and not has_denoiser
