"""A module for each family, and for the classes that families share. Each has its ``NETWORKS``."""

import importlib
import pkgutil

from shardstudio.errors import ModelError
from shardstudio.runtime.tracing.network import Network


def network_of(class_name: str) -> Network:
    networks: dict[str, Network] = {}
    for module in pkgutil.iter_modules(__path__):
        networks |= importlib.import_module(f"{__name__}.{module.name}").NETWORKS
    if class_name not in networks:
        raise ModelError(
            f"A {class_name} cannot be planned. The supported networks are {', '.join(networks)}."
        )
    return networks[class_name]
