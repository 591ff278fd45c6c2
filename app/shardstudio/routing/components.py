"""The models in a pipeline, and the part that each plays."""

from collections.abc import Iterator
from typing import Any, Literal

from torch import nn

from .layout import offload_device

Role = Literal["model", "text encoder", "controlnet", "controlnet sum"]


def models(pipe: Any) -> Iterator[tuple[str, nn.Module, Role]]:
    for name, component in pipe.components.items():
        if not isinstance(component, nn.Module):
            continue
        model = _uncompiled(component)
        # Offloaded nets visit their GPU together, so they count as one.
        if name == "controlnet" and hasattr(model, "nets") and not offload_device(model):
            yield name, model, "controlnet sum"
            for index, net in enumerate(model.nets):
                yield f"{name}.nets.{index}", _uncompiled(net), "controlnet"
        elif name == "controlnet":
            yield name, model, "controlnet"
        else:
            yield name, model, "text encoder" if name.startswith("text_encoder") else "model"


def is_denoiser(name: str) -> bool:
    return name.startswith(("transformer", "unet"))


def _uncompiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)
