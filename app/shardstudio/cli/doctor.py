"""``doctor``: a report fit for a bug report. It exits 1 if it found a fault."""

import itertools
import platform
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import huggingface_hub

from shardstudio import __version__
from shardstudio.checkpoints.library import Library
from shardstudio.cli.demo_checks import Line, demo_checks
from shardstudio.engine.fleet import hosts
from shardstudio.engine.fleet.measurements import Measurements
from shardstudio.engine.wording import counted
from shardstudio.errors import StudioError, without_secrets
from shardstudio.events import Notice
from shardstudio.machine import monitor, ram
from shardstudio.machine.builds import Build
from shardstudio.planning import Card, Host
from shardstudio.protocol import Update
from shardstudio.settings import Hardware, Settings, log_file
from shardstudio.units import memory_text

_PACKAGES = ("diffusers", "transformers", "accelerate", "gguf", "gradio")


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
    yield from _cards_and_links(measurements.applied_to(host).selected(hardware), hardware.via_host)
    if not host.no_collectives:
        yield from _collectives(measurements, host, hardware)
    yield "", True
    yield from demo_checks(replace(settings, hardware=hardware), measurements.applied_to(host))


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
    return "~" / path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path


def _cards_and_links(host: Host, via_host: bool) -> Iterator[Line]:
    for card in host.cards:
        name = card.name
        if host.backend == "cuda":
            name += ", capability {}.{}".format(*card.capability)
        free, total = memory_text(card.total_bytes - card.used_bytes), memory_text(card.total_bytes)
        is_sound = card.measured or not card.uuid
        yield f"GPU {card.index}: {name}, {free} free of {total}{_speeds(card)}", is_sound
    for source, target in itertools.permutations((card.index for card in host.cards), 2):
        start = f"Link {source} -> {target}"
        if (link := host.links.get((source, target))) is None:
            yield f"{start}: could not be tested; see the log", False
            continue
        state = "correct" if link.sound else "CORRUPTS DATA; the app will go through host memory"
        if via_host:
            state = "not tested, as copies go through host memory"
        yield f"{start}: {state}, {link.bytes_per_second / 1e9:.1f} GB/s", link.sound


def _speeds(card: Card) -> str:
    if not card.measured:
        return ", speed could not be measured; see the log" if card.uuid else ""
    link = card.host_bytes_per_second / 1e9
    return f", {card.flops / 1e12:.3g} TFLOPS and {link:.1f} GB/s from the host (measured)"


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
