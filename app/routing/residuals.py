"""Brings the residuals of several ControlNets together, to be summed."""

from typing import Any

import torch

from .calls import Call
from .containers import map_tensors


def meet_earlier(summing: Call, residuals: Any) -> Any:
    if summing.sum_devices is None:
        summing.sum_devices = map_tensors(lambda tensor: tensor.device, residuals)
        return residuals

    def meet(value: Any, devices: Any) -> Any:
        if isinstance(devices, torch.device):
            return summing.send(value, devices)
        if isinstance(value, dict):
            return type(value)(**{key: meet(item, devices.get(key)) for key, item in value.items()})
        if isinstance(value, (list, tuple)) and devices is not None:
            return type(value)([*map(meet, value, devices), *value[len(devices) :]])
        return value

    return meet(residuals, summing.sum_devices)
