"""Brings the residuals of several ControlNets together, to be summed."""

from typing import Any

import torch

from .calls import Call
from .containers import map_tensors


def meet_earlier(summing: Call, residuals: Any) -> Any:
    if summing.sum_devices is None:
        summing.sum_devices = map_tensors(lambda tensor: tensor.device, residuals)
        return residuals
    return _meet(summing, residuals, summing.sum_devices)


def _meet(summing: Call, value: Any, devices: Any) -> Any:
    # A nested function that calls itself is a reference cycle, which would keep the call's copies.
    if isinstance(devices, torch.device):
        return summing.send(value, devices)
    if isinstance(value, dict):
        met = {key: _meet(summing, item, devices.get(key)) for key, item in value.items()}
        return type(value)(**met)
    if isinstance(value, (list, tuple)) and devices is not None:
        pairs = zip(value, devices, strict=False)
        return type(value)([*(_meet(summing, *pair) for pair in pairs), *value[len(devices) :]])
    return value
