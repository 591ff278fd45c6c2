"""A driver that lists cards, whether or not this machine has any."""

from types import SimpleNamespace

import pynvml


def stand_ins(driver="550.54", cards=(("RTX 3090", (8, 6)),) * 2, busy_percent=0):
    """By NVML's function names. Card i has the UUID "i"."""

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    return {name: unsupported for name in vars(pynvml) if name.startswith("nvmlDeviceGet")} | {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": {f"GPU-{i}": i for i in range(len(cards))}.get,
        "nvmlDeviceGetName": lambda index: cards[index][0],
        "nvmlDeviceGetCudaComputeCapability": lambda index: cards[index][1],
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(free=2**28),
        "nvmlDeviceGetUtilizationRates": lambda index: SimpleNamespace(gpu=busy_percent),
    }
