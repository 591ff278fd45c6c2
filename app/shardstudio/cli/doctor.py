"""``doctor``: a report fit for a bug report. It exits 1 if it found a fault."""

import contextlib
import functools
import itertools
import platform
from argparse import Namespace
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import huggingface_hub
import numpy as np

from shardstudio import __version__, system
from shardstudio.checkpoints import catalog, resolve
from shardstudio.checkpoints.library import Library
from shardstudio.cli.shared import stock_worker
from shardstudio.engine.fleet import hosts, profiles
from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.engine.fleet.measurements import Measurements
from shardstudio.engine.fleet.processes import Workers
from shardstudio.engine.helpers.small_models import ControlMaps
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.engine.wording import counted
from shardstudio.errors import KernelsFailed, StudioError, without_secrets
from shardstudio.events import Notice
from shardstudio.machine import monitor, ram
from shardstudio.machine.builds import Build
from shardstudio.planning import Card, Host, notes, precision
from shardstudio.planning.hardware.systems import usual_driver_bytes
from shardstudio.planning.plan import Transport
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.protocol import Baseline, Draw, Update
from shardstudio.requests.tasks import Control, DrawRequest, InpaintRequest, Request
from shardstudio.settings import ASSETS, Hardware, Settings, log_file
from shardstudio.units import memory_text

_PACKAGES = ("diffusers", "transformers", "accelerate", "comfy-kitchen", "gguf", "gradio")
Line = tuple[str, bool]  # text, and whether it is sound
# In levels of 255, since cards of different kinds round differently. In half precision that can
# move an edge by a pixel, so the mean counts there, and otherwise the worst pixel.
_TOLERANCE = 2
_STEPS = 4


def run(options: Namespace, settings: Settings) -> int:
    found = hosts.probe(settings)
    settings, host = hosts.detect(settings, found=found)
    faults = 0
    for text, sound in _report(settings, host, found.build):
        faults += not sound
        print(text if sound else f"FAULT: {text}", flush=True)
    print(f"\n{counted(faults, 'fault') if faults else 'No faults'} found.")
    return int(faults > 0)


def _chosen(host: Host, hardware: Hardware) -> list[Card]:
    """With the cards that cannot be used, which are to be reported and not refused."""
    forgiving = replace(host, cards=tuple(replace(card, unusable=None) for card in host.cards))
    chosen = {card.index for card in forgiving.selected(hardware).cards}
    return [card for card in host.cards if card.index in chosen]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def _report(settings: Settings, host: Host, build: Build) -> Iterator[Line]:
    kernels = " ".join(build.kernels) or "none"
    for text in (
        f"Shard Studio {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        f"torch {build.version}, CUDA {build.cuda or 'none'}, kernels: {kernels}",
        f"Driver: {monitor.driver_version() or 'NVML is not available'}",
        f"Host memory: {memory_text(ram.available_bytes())} available",
        *_commit_room(host),
        f"Hub token: {'set' if huggingface_hub.get_token() else 'not set'}",
        f"Workers' log: {_from_home(log_file())}",
        "",
    ):
        yield text, True
    if settings.models_dir:
        yield from ((text, True) for text in _models(Library(settings)))
    if host.fault:
        yield host.fault, False
        return
    chosen = _chosen(host, settings.hardware)
    for card in (card for card in chosen if card.unusable):
        yield f"GPU {card.index}: {card.unusable}", False
    if not (usable := tuple(card.index for card in chosen if not card.unusable)):
        return
    hardware = Hardware(gpus=usable, via_host=settings.hardware.via_host)
    measurements = Measurements(host, settings.hang_seconds, fresh=True)
    updates: list[Update] = []
    measurements.measure(hardware, updates.append)
    yield from _faults(updates)
    measured = measurements.applied_to(host).selected(hardware)
    yield from _cards(measured, measurements.doubted)
    yield from _links(measured, measurements.doubted, hardware.via_host)
    if len(usable) > 1 and all(card.measured for card in measured.cards):
        rate = measured.exchange_speed(usable, "threads")
        yield f"Through host memory, the GPUs exchange at {rate / 1e9:.1f} GB/s", True
    if not host.no_collectives:
        yield from _collectives(measurements, host, hardware)
    elif len(usable) > 1:
        yield f"Only the tensor strategy needs NCCL, and {host.no_collectives}.", True
    yield "", True
    yield from _demo_checks(replace(settings, hardware=hardware), measurements.applied_to(host))


def _commit_room(host: Host) -> Iterator[str]:
    if host.commit_room_bytes is not None:
        yield f"With the page file: {memory_text(host.commit_room_bytes)}, for the GPUs' memory too"


def _models(library: Library) -> Iterator[str]:
    library.read_all()
    yield f"Models folders: {len(library.own)} usable, {len(library.unusable)} not"
    for name, reason in library.unusable.items():
        # A file's name may hold a terminal's control characters.
        yield "".join(c if c.isprintable() else "?" for c in f"  {name}: {reason}")
    yield ""


def _faults(updates: list[Update]) -> Iterator[Line]:
    return ((update.text, False) for update in updates if isinstance(update, Notice))


def _from_home(path: Path) -> Path:
    """Without the user's name."""
    home = "%USERPROFILE%" if system.name() == "windows" else "~"
    return home / path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path


def _cards(host: Host, doubted: Container[int]) -> Iterator[Line]:
    for card in host.cards:
        name = card.name
        if host.backend == "cuda":
            name += ", capability {}.{}".format(*card.capability)
        free, total = memory_text(card.total_bytes - card.used_bytes), memory_text(card.total_bytes)
        start = f"GPU {card.index}: {name}, {free} free of {total}"
        if card.driver_bytes:
            is_usual = card.driver_bytes == usual_driver_bytes(card, host.system)
            source = "an estimated " if is_usual else ""
            start += f" (Windows allows {source}{memory_text(card.driver_bytes)})"
        if card.index in doubted:
            advice = "Close other programs that use it, and run doctor again"
            yield f"{start}. No such card has the speed measured, so it is not kept. {advice}", True
        else:
            yield f"{start}{_speeds(card)}", card.measured or not card.uuid
        if card.measured or card.failed_kernels or card.index in doubted:
            yield from _kernels(card)


def _kernels(card: Card) -> Iterator[Line]:
    if not card.has_int8_cores:
        yield notes.no_int8_cores(card), True
    for name, fault in card.failed_kernels:
        yield str(KernelsFailed({card.index: {name: fault}})), False
    if not card.failed_kernels:
        yield f"GPU {card.index}: its fused kernels agree with plain torch", True


def _links(host: Host, doubted: Container[int], via_host: bool) -> Iterator[Line]:
    for source, target in itertools.permutations((card.index for card in host.cards), 2):
        start = f"Link {source} -> {target}"
        if (link := host.links.get((source, target))) is None:
            yield f"{start}: could not be tested; see the log", False
            continue
        state = "correct" if link.sound else "CORRUPTS DATA; the app will go through host memory"
        if via_host:
            state = "not tested, as copies go through host memory"
        if source not in doubted and target not in doubted:
            state += f", {link.bytes_per_second / 1e9:.1f} GB/s"
        yield f"{start}: {state}", link.sound


def _speeds(card: Card) -> str:
    if not card.measured:
        return ", speed could not be measured; see the log" if card.uuid else ""
    link = card.host_bytes_per_second / 1e9
    int8 = f", {card.int8_flops / 1e12:.3g} TOPS in int8" if card.multiplies_in_int8 else ""
    return f", {card.flops / 1e12:.3g} TFLOPS{int8} and {link:.1f} GB/s from the host (measured)"


def _collectives(measurements: Measurements, host: Host, hardware: Hardware) -> Iterator[Line]:
    cards, library = frozenset(hardware.gpus or ()), "NCCL" if host.backend == "cuda" else "gloo"
    updates: list[Update] = []
    rate = None
    while rate is None and not measurements.applied_to(host).no_collectives:
        try:
            with measurements.self_test([cards], hardware, updates.append):
                rate = measurements.time_collectives(cards, hardware)
        except StudioError as error:
            updates.append(Notice(f"{library} failed: {without_secrets(str(error))}"))
            break
    yield from _faults(updates)
    if rate is not None:
        speed = f", all-reduce at {rate / 1e9:.1f} GB/s" if len(cards) > 1 else ""
        yield f"{library} on {counted(len(cards), 'GPU')} passes its self-test{speed}", True


def _demo_checks(settings: Settings, host: Host) -> Iterator[Line]:
    """The demo models, sharded, against stock diffusers on one device."""
    examples = ASSETS / "examples"
    control = Control(image=examples / "shapes.png")
    flux = DrawRequest(prompts=("a red circle",), steps=_STEPS, controls=(control,))
    inpaint = InpaintRequest(
        prompts=("red",),
        steps=_STEPS,
        image=examples / "scene.png",
        mask=examples / "scene-mask.png",
    )
    settings, host = replace(settings, demo=True, offer=()), host.selected(settings.hardware)
    half = "bfloat16" if precision.has_bfloat16(host) else "float16"
    if catalog.find("demo-flux"):  # a family may have been removed
        yield from _Demo(settings, host, flux).checks("Flux ControlNet", half, "sequence", "tensor")
    if catalog.find("demo-inpaint"):
        yield from _Demo(settings, host, inpaint).checks("SDXL inpainting", "float16", "guidance")


class _Demo:
    def __init__(self, settings: Settings, host: Host, request: Request) -> None:
        self._settings, self._host = settings, host
        self._resolved = Resolver(settings).resolve(request, True, ControlMaps(settings).make)
        self._stack = resolve(self._resolved.selection)
        self._in_flight = min(3, len(host.cards) + 1)
        self._stock = functools.cache(self._draw_stock)

    def checks(self, title: str, half: str, *with_ranks: str) -> Iterator[Line]:
        count = len(self._host.cards)
        start = f"Demo {title} on {counted(count, 'GPU')}"
        at_once = self._in_flight
        yield self._check(f"{start}, {at_once} pictures in flight", "stages", "float32", at_once)
        yield self._check(f"{start}, in {half}", "stages", half, 1)
        hardware = self._settings.hardware
        for name in with_ranks if count > 1 else ():
            for transport in STRATEGIES[name].usable_transports(self._host, hardware):
                way = " through host memory" if transport == "threads" else ""
                yield self._check(f"Demo {title}, with {name}{way}", name, "float32", 1, transport)

    def _check(
        self,
        start: str,
        strategy: str,
        dtype: str,
        pictures: int,
        transport: Transport | None = None,
    ) -> Line:
        try:
            sharded = self._draw_sharded(strategy, dtype, pictures, transport)
            differences = np.abs(sharded - self._stock(dtype)[:pictures])
        except StudioError as error:
            return f"{start}: {without_secrets(str(error))}", False
        if dtype == "float32":
            worst = differences.max()
            return f"{start}: differs from one device by {worst} of 255", worst <= _TOLERANCE
        mean = differences.mean()
        return f"{start}: differs from one device by {mean:.2f} on average", mean <= _TOLERANCE

    def _draw_sharded(
        self, strategy: str, dtype: str, pictures: int, transport: Transport | None
    ) -> np.ndarray:
        hardware = replace(self._settings.hardware, strategy=strategy, dtype=dtype, reserve=0)
        plan = profiles.planner(self._stack, self._resolved.work, self._host, hardware).plan()
        plan = replace(plan, groups=plan.groups[:1], transport=transport)
        deployment = Deployment(self._resolved.selection, self._stack, self._host, hardware, plan)
        with contextlib.closing(deployment), ThreadPoolExecutor(pictures) as pool:
            deployment.load(self._settings.hang_seconds)
            draw = functools.partial(self._draw, deployment.groups[0])
            return np.stack(list(pool.map(draw, range(pictures))))

    def _draw_stock(self, dtype: str) -> np.ndarray:
        dtypes = dict.fromkeys(self._stack.networks, dtype)
        setup = Baseline("one-device", self._stack, self._host, dtypes)
        with stock_worker(setup, self._settings) as group:
            seeds = range(self._in_flight if dtype == "float32" else 1)
            return np.stack([self._draw(group, seed) for seed in seeds])

    def _draw(self, group: Workers, seed: int) -> np.ndarray:
        resolved = self._resolved
        answers = group.run(Draw(resolved.inputs, resolved.request.prompts[0], seed)) or []
        return np.asarray(answers[0].image, dtype=int)
