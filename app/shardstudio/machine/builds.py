"""Why an installed torch cannot use the GPUs, and the command that installs one that can."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardstudio import system

Capability = tuple[int, int]


@dataclass(frozen=True)
class Build:
    """The installed torch."""

    version: str
    cuda: str | None = None
    kernels: tuple[str, ...] = ()
    complaint: str = ""  # what it said when it looked for GPUs


@dataclass(frozen=True)
class Wheel:
    tag: str
    driver: int
    oldest: Capability
    newest: Capability

    def served(self, capabilities: Sequence[Capability]) -> int:
        return sum(self.oldest <= capability <= self.newest for capability in capabilities)

    def runs_on(self, driver: str | None) -> bool:
        return driver is None or major(driver) >= self.driver


_DRIVERS = {"12": 525, "13": 580}  # the least that each major version of CUDA needs
_WHEELS = (
    Wheel("cu130", _DRIVERS["13"], (7, 5), (99, 0)),
    Wheel("cu126", _DRIVERS["12"], (5, 0), (9, 0)),
)


def missing_kernels(
    name: str, capability: Capability, build: Build, driver: str | None
) -> str | None:
    for arch in build.kernels:
        kind, _, digits = arch.partition("_")
        if not digits[:1].isdigit():
            return None  # not NVIDIA's naming, so nothing can be told
        built = divmod(int(digits.rstrip("af")), 10)
        # Binaries run within their major version; PTX compiles for anything later.
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return None
    return (
        f"torch {build.version} has no kernels for the {name} (compute capability "
        f"{capability[0]}.{capability[1]}). {_remedy(build, driver, [capability])}"
    )


def unseen_gpus(
    cards: Sequence[tuple[str, Capability | None]], build: Build, driver: str, visible: str | None
) -> str:
    """For cards that NVML lists while torch has none. ``visible`` is CUDA_VISIBLE_DEVICES."""
    names = ", ".join(name for name, _ in cards)
    start = f"This machine has NVIDIA GPUs ({names}) that torch {build.version} cannot use:"
    remedy = _remedy(build, driver, [capability for _, capability in cards if capability])
    if build.cuda is None:
        return f"{start} it was built without CUDA. {remedy}"
    if major(driver) < (needed := _DRIVERS.get(build.cuda.partition(".")[0], 0)):
        return f"{start} its CUDA {build.cuda} needs driver {needed} or later. {remedy}"
    if visible is not None:
        return f"{start} CUDA_VISIBLE_DEVICES is {visible!r}. Correct it, or unset it."
    return (
        f"{start} CUDA did not start ({build.complaint or 'no reason was given'}). After a driver "
        "update or a suspend, restart the machine; in a container, pass --gpus all to Docker."
    )


def best_wheel(driver: str | None, capabilities: Sequence[Capability]) -> Wheel:
    """That which serves the most cards, even if it needs a newer driver."""
    return max(_WHEELS, key=lambda wheel: (wheel.served(capabilities), wheel.runs_on(driver)))


def _remedy(build: Build, driver: str | None, capabilities: Sequence[Capability]) -> str:
    wheel = best_wheel(driver, capabilities)
    if capabilities and not wheel.served(capabilities):
        return "No build of this torch supports so old a card."
    version = build.version.partition("+")[0]
    command = (
        f"`{system.python_text()} -m pip install torch=={version}+{wheel.tag} "
        f"--index-url https://download.pytorch.org/whl/{wheel.tag}`"
    )
    if not wheel.runs_on(driver):
        update = f"The driver is {driver}: update it to {wheel.driver} or later"
        installed = f"cu{build.cuda}".replace(".", "") == wheel.tag
        return f"{update}." if installed else f"{update}, then run {command}"
    if not _WHEELS[0].runs_on(driver):
        older = f"Driver {driver} is older than the {_WHEELS[0].driver} that the usual build needs"
        return f"{older}, so stop the app and install the CUDA 12.6 build: {command}"
    return f"Stop the app, and install a build that can: {command}"


def major(driver: str) -> int:
    return int(driver.partition(".")[0])
