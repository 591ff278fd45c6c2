"""Tests and times the chosen cards, their links to each other and to the host, and collectives."""

import functools
import itertools
import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch.nn.functional import scaled_dot_product_attention

from shardstudio.events import Progress
from shardstudio.planning import Card, Host, Link
from shardstudio.planning.hardware.cards import CardSpeeds
from shardstudio.protocol import LINKING, Measure, TimeCollectives
from shardstudio.routing import link_is_sound
from shardstudio.routing.links import transfer
from shardstudio.runtime import devices
from shardstudio.runtime.kernels.selftest import choose_kernels
from shardstudio.runtime.parallel.nccl import NcclPeers
from shardstudio.runtime.weights.int8 import rounded
from shardstudio.runtime.weights.upload import staging, upload
from shardstudio.worker.service import Channel, Service

_log = logging.getLogger(__name__)
# A cold card boosts above the clock that its power limit lets it keep.
_HEATING_SECONDS, _TIMED_SECONDS = 2.0, 0.5
_BURST_SECONDS = 0.02  # of work between two waits, so that launches do not count
_HEADS, _HEAD_WIDTH = 24, 128  # as in Flux
_ALIKE = 0.05
_CALLS = 4  # that are timed together, so that a launch does not count
_PAYLOAD_ELEMENTS = 14 * 10**6  # of 16 bits: what crosses a cut in Flux at 1024 x 1024


class Measurer(Service):
    """What cannot be measured, as on a card that is full, keeps its assumed figure."""

    def __init__(self, setup: Measure) -> None:
        self._host, self._via_host = setup.host, setup.via_host
        devices.activate(setup.host, (card.index for card in setup.host.cards))

    def start(self, channel: Channel) -> Host:
        host = self._host = self._with_tested_kernels()
        # All at once, as they share a power supply and a case when they draw.
        with ThreadPoolExecutor(len(host.cards)) as pool:
            heated = list(pool.map(self._heated, host.cards))
        pairs = zip(host.cards, heated, strict=True)
        cards = [self._with_host_link(hot) if hot else assumed for assumed, hot in pairs]
        links = {}
        for pair in itertools.permutations((card.index for card in cards), 2):
            try:
                links[pair[0], pair[1]] = self._link(*map(self._device, pair))
            except RuntimeError:
                _log.exception("The link from GPU %d to GPU %d could not be measured", *pair)
        return replace(host, cards=_evened(cards), links=links)

    def _with_tested_kernels(self) -> Host:
        host, faults = self._host, dict[int, dict[str, str]]()
        for card in sorted(host.cards, key=lambda card: card.capability, reverse=True):
            try:
                faults |= choose_kernels(host, [card.index], _half_precision(card))
            except RuntimeError:
                _log.exception("The kernels could not be tested on GPU %d", card.index)
        return replace(host, cards=tuple(c.failing(faults.get(c.index, {})) for c in host.cards))

    def _device(self, index: int) -> torch.device:
        return torch.device(self._host.device(index))

    def _heated(self, card: Card) -> Card | None:
        if card.uuid is None:
            return None  # a virtual card has no speed of its own
        try:
            return _with_heated_speeds(card, self._device(card.index))
        except RuntimeError:
            _log.exception("GPU %d could not be measured", card.index)
            return None

    def _with_host_link(self, card: Card) -> Card:
        device, payload = self._device(card.index), _payload(torch.device("cpu"))
        try:
            seconds = _seconds(lambda: upload([payload], device, payload.dtype), device)
            pinned_speed = _pinned_speed(payload, device)
            # For machines without NVML. It includes one context, so it errs on the safe side.
            free, total = torch.accelerator.get_memory_info(card.index)
        except RuntimeError:
            _log.exception("The host's link to GPU %d could not be measured", card.index)
            return self._host.card(card.index)
        return replace(
            card,
            host_bytes_per_second=payload.nbytes / seconds,
            pinned_bytes_per_second=pinned_speed,
            used_bytes=max(0, total - free - torch.accelerator.memory_reserved(card.index)),
            measured=True,
        )

    def _link(self, source: torch.device, target: torch.device) -> Link:
        with warnings.catch_warnings(action="ignore"):
            sound = self._via_host or link_is_sound(source, target)
        payload = _payload(source)
        seconds = _seconds(lambda: transfer(payload, target, self._via_host), target)
        return Link(sound, payload.nbytes / seconds)


class CollectiveTimer(Service):
    def __init__(self, setup: TimeCollectives) -> None:
        self._setup = setup
        devices.activate(setup.host, [setup.cards[setup.rank]])

    def start(self, channel: Channel) -> float:
        """The bytes a second that this rank sends in an all-reduce, with all links loaded."""
        setup, count = self._setup, len(self._setup.cards)
        device = torch.device(setup.host.device(setup.cards[setup.rank]))
        payload = _payload(device)  # first, as opening a context is no part of the test's time
        channel.send(Progress(LINKING))
        peers = NcclPeers(setup.store, setup.rank, [1.0] * count, device, setup.peer_access)
        seconds = _seconds(lambda: peers.sum(payload), device)
        return payload.nbytes * 2 * (count - 1) / count / seconds


def _with_heated_speeds(card: Card, device: torch.device) -> Card:
    devices.make_current(device)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    for side in (256, 1024, 4096):
        # Random values draw more power than constant ones, and so run slower.
        square = torch.randn(side, side, device=device, dtype=dtype)
        seconds = _seconds(functools.partial(torch.matmul, square, square), device)
        if seconds > _BURST_SECONDS / 4:
            break
    burst = math.ceil(_BURST_SECONDS / seconds)

    def products_per_second(duration: float) -> float:
        start, done = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration:
            for _ in range(burst):
                square @ square
            devices.finish(device)
            done += burst
        return done / elapsed

    products_per_second(_HEATING_SECONDS)
    flops = 2 * side**3 * products_per_second(_TIMED_SECONDS)

    heads = torch.randn(1, _HEADS, side, _HEAD_WIDTH, device=device, dtype=dtype)
    attending = _seconds(lambda: scaled_dot_product_attention(heads, heads, heads), device)
    wide = square.float()
    multiplying = _seconds(lambda: wide @ wide, device)
    large = square.repeat(2, 2)  # beyond a card's cache
    moving = _seconds(large.neg, device)
    return replace(
        card,
        flops=flops,
        attention_share=4 * heads.numel() * side / attending / flops,
        float32_share=2 * side**3 / multiplying / flops,
        flops_per_byte=flops * moving / (2 * large.nbytes),
        int8_share=_int8_flops(square, moving / large.nbytes) / flops
        if card.multiplies_in_int8
        else 1,
    )


def _int8_flops(square: torch.Tensor, seconds_per_byte: float) -> float:
    """Of the product alone. The planner counts the rounding of its inputs as memory traffic."""
    weight = rounded(square)
    seconds = _seconds(lambda: [weight.linear(square, None) for _ in range(_CALLS)], square.device)
    rounding = 0.75 * square.nbytes * seconds_per_byte
    return 2 * len(square) ** 3 / max(seconds / _CALLS - rounding, seconds / _CALLS / 2)


def _pinned_speed(payload: torch.Tensor, device: torch.device) -> float:
    """Each way, with both under way at once, as between ranks that are threads."""
    if staging(device).fault:
        return payload.nbytes / _seconds(lambda: payload.to(device).cpu(), device)
    runtime = devices.runtime(device)
    inward, outward = (devices.pinned(payload.clone(), device) for _ in range(2))
    arriving, leaving, side = _payload(device), _payload(device), runtime.Stream(device)
    devices.finish(device)

    def both_ways() -> None:
        with runtime.stream(side):
            outward.copy_(leaving, non_blocking=True)
        arriving.copy_(inward, non_blocking=True)
        side.synchronize()

    return payload.nbytes / _seconds(both_ways, device)


def _half_precision(card: Card) -> torch.dtype:
    return torch.bfloat16 if card.has_bfloat16 else torch.float16


def _evened(cards: list[Card]) -> tuple[Card, ...]:
    """Alike cards get the same figures, or noise would move the cuts. A slow one keeps its own."""

    def evened(card: Card) -> Card:
        alike = (CardSpeeds.of(c) for c in cards if c.measured and c.name == card.name)
        usual = CardSpeeds(*map(statistics.median, zip(*alike, strict=True)))
        if abs(card.flops / usual.flops - 1) >= _ALIKE:
            return card
        return replace(  # its slot is its own
            usual.given_to(card),
            host_bytes_per_second=card.host_bytes_per_second,
            pinned_bytes_per_second=card.pinned_bytes_per_second,
        )

    return tuple(evened(card) if card.measured else card for card in cards)


def _payload(device: torch.device) -> torch.Tensor:
    return torch.zeros(_PAYLOAD_ELEMENTS, dtype=torch.float16, device=device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        devices.finish(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # the first run warms up
