"""Where each module of a model computes, read from its tensors."""

from weakref import WeakKeyDictionary

import torch
from torch import nn

from .offloading import offload_device


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


class Layout:
    """A snapshot of a model's placement. It keeps no module alive."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self._devices: WeakKeyDictionary[nn.Module, tuple[torch.device, ...]] = WeakKeyDictionary()
        # The paths of the layers on the meta device. They count as being on no device.
        self.emptied: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self.all_devices = self._read(model, name, None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and vars(self) == vars(other)

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._devices

    @property
    def is_split(self) -> bool:
        return len(self.all_devices) > 1

    def devices(self, module: nn.Module) -> tuple[torch.device, ...]:
        """The devices that a module computes on, its own tensors' first."""
        return self._devices[module]

    def device(self, module: nn.Module) -> torch.device:
        """Where a module takes its inputs and leaves its outputs, unless it has a flow."""
        return self._devices[module][0]

    def _read(
        self, module: nn.Module, path: str, visited: torch.device | None
    ) -> tuple[torch.device, ...]:
        visited = offload_device(module) or visited
        devices = [visited or tensor.device for tensor in own_tensors(module)]
        if any(device.type == "meta" for device in devices):
            self.emptied[module] = path
            devices = [device for device in devices if device.type != "meta"]
        for name, child in module.named_children():
            devices += self._read(child, f"{path}.{name}", visited)
        self._devices[module] = distinct = tuple(dict.fromkeys(devices))
        return distinct
