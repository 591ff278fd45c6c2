"""Copies between devices, avoiding the GPU-to-GPU links that corrupt data."""

import itertools
import warnings
from collections.abc import Iterable

import torch

_TEST_ELEMENTS = 2**18
_verdicts: dict[tuple[torch.device, torch.device], bool] = {}


class CorruptLinkWarning(RuntimeWarning):
    """A direct copy between two GPUs changed the data."""


def link_is_sound(source: torch.device | str, target: torch.device | str) -> bool:
    """Whether random data survives a direct copy. Each link is tested once in a process."""
    link = torch.device(source), torch.device(target)
    if link not in _verdicts:
        # Its own generator, so that the test leaves the user's random numbers as they were.
        generator = torch.Generator()
        generator.seed()
        sent = torch.rand(_TEST_ELEMENTS, generator=generator, device="cpu")
        _verdicts[link] = torch.equal(sent, sent.to(link[0]).to(link[1]).cpu())
        if not _verdicts[link]:
            warnings.warn(
                f"Direct copies from {source} to {target} arrive corrupted, so they will go "
                "through host memory, which is slower. The usual cause is PCIe peer access "
                "with IOMMU or ACS switched on.",
                CorruptLinkWarning,
                stacklevel=2,
            )
    return _verdicts[link]


def check_links(devices: Iterable[torch.device]) -> None:
    """Test every link between these devices' GPUs now, and not at its first use."""
    gpus = [device for device in devices if device.type != "cpu"]
    for source, target in itertools.permutations(gpus, 2):
        link_is_sound(source, target)


def is_known_corrupt(source: torch.device, target: torch.device) -> bool:
    return not _verdicts.get((source, target), True)


def any_link_is_corrupt() -> bool:
    return not all(_verdicts.values())


def transfer(tensor: torch.Tensor, target: torch.device, via_host: bool) -> torch.Tensor:
    between_gpus = not tensor.is_cpu and target.type != "cpu"
    if between_gpus and (via_host or not link_is_sound(tensor.device, target)):
        tensor = tensor.cpu()
    return tensor.to(target)
