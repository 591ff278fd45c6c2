"""One rank of a plan, as a pipeline that is loaded once and then called for each picture."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from shardstudio.checkpoints import Stack
from shardstudio.errors import KernelsFailed, StopRequested
from shardstudio.events import Drawn, Notice, Progress, Tell, meter
from shardstudio.planning import Host, Plan, precision
from shardstudio.planning.cost.vae import tile_size
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.requests.prepared import Prepared
from shardstudio.routing import CorruptLinkWarning, route
from shardstudio.routing.containers import map_tensors
from shardstudio.routing.links import check_links
from shardstudio.runtime import devices
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.compile import compile_blocks
from shardstudio.runtime.devices import DeviceLocks
from shardstudio.runtime.drawing import Drawing, Palette
from shardstudio.runtime.families import Loaded, PictureState, network_of, runtime_of
from shardstudio.runtime.kernels.selftest import choose_kernels
from shardstudio.runtime.loras.active import Loras
from shardstudio.runtime.parallel.peers import Peers
from shardstudio.runtime.pipelines import Pipes
from shardstudio.runtime.placed import PlacedNetworks
from shardstudio.runtime.prompts import Prompts
from shardstudio.runtime.weights import loading
from shardstudio.runtime.weights.upload import staging
from shardstudio.settings import Hardware

_POLL_SECONDS = 0.1


def _ignore(update: Progress | Notice) -> None:
    pass


class PlannedPipeline:
    """After ``load()``, ``pipeline(inputs, prompt, seed).image`` is a picture.

    Several threads may call it at once, with the same LoRAs. They take turns on each card.
    """

    def __init__(
        self,
        stack: Stack,
        plan: Plan,
        host: Host,
        hardware: Hardware,
        *,
        group: int = 0,
        rank: int = 0,
        weightless: bool = False,
    ) -> None:
        self._stack, self._plan, self._host, self._hardware = stack, plan, host, hardware
        self._is_first = rank == 0
        self.networks = PlacedNetworks(stack, plan, host, hardware, plan.groups[group][rank])
        devices.activate(host, self.networks.cards, weightless=weightless)
        self._devices = {card: self.networks.device(card) for card in self.networks.cards}
        self.home = self._devices[self.networks.arrangement.home]
        self._locks = DeviceLocks(self._devices)
        self._peers: Peers | None = None
        self._token_peers: Peers | None = None  # the same, if the tokens are split between them
        self._picture_states: Sequence[PictureState] = ()
        self._palette: Palette | None = None
        self._preparing = threading.Lock()
        self._drawing = devices.new_lock()
        self._checks = Checks(precision.has_bfloat16(host.selected(hardware)))
        self.drawing_threads: set[int] = set()

    def limit_memory(self, limit_bytes: Mapping[int, int]) -> None:
        own = {card: size for card, size in limit_bytes.items() if card in self._devices}
        devices.limit_memory(self._host, own)

    def load(self, peers: Peers | None = None, tell: Tell = _ignore) -> None:
        """``peers`` are the group's other ranks, if the plan has any.

        Raises KernelsFailed if a card fails a kernel that the plan's host does not say it fails.
        """
        self.build(peers, tell)
        self.fill(tell)
        self.connect()

    def build(self, peers: Peers | None, tell: Tell) -> None:
        """The first part of loading. Ranks that are threads may do only the second at once."""
        host, hardware = self._host, self._hardware
        self._peers = peers
        self._token_peers = peers if STRATEGIES[self._plan.strategy].splits_tokens else None
        if not (peers or hardware.via_host):
            self._test_links(tell)
        dtype = self.networks.dtype(self._stack.denoiser)
        if faults := choose_kernels(host, self._devices, dtype):
            raise KernelsFailed(faults)
        self.limit_memory({card.index: host.budget_bytes(card, hardware) for card in host.cards})
        tell(Progress("Loading"))
        self._check_pinning(tell)
        self._helpers = {name: loading.helper(part) for name, part in self._stack.helpers.items()}
        self.networks.build(peers)

    def fill(self, tell: Tell) -> None:
        self.networks.fill(meter(tell, "Loading"))
        self._finish_all()
        devices.end_of_task()

    def connect(self) -> None:
        stack, host, hardware = self._stack, self._host, self._hardware
        self.networks.connect(self._peers, self._locks)
        models, denoiser = self.networks.models, self.networks.models[stack.denoiser]
        # Strict, as the forecast counts only the copies between modules.
        place = functools.partial(route, via_host=hardware.via_host, home=self.home, strict=True)
        self._pipes = Pipes(stack, models | self._helpers, place)
        vae = models["vae"]
        self._checks.guard_vae(vae, self.networks.dtype("vae"))
        network_of(stack.networks["vae"].class_name).set_tiles(vae, tile_size(vae.config))
        if hardware.compile:
            for name in (stack.denoiser, *stack.controlnets):
                compile_blocks(models[name], denoiser._repeated_blocks)
        parts, locks = self._pipes.parts, self._locks
        loaded = Loaded(stack, self._plan, hardware, models, parts, locks, self._token_peers)
        self._picture_states = runtime_of(stack.family).speed_up(loaded)
        self.pipe = self._pipes.basic  # routed last, so that routing wraps all of the above
        self.loras = Loras(self.networks, stack, self.home)
        self._prompts = Prompts(stack, self._checks, self._token_peers)
        self._finish_all()
        devices.release_cache(host)  # of the default streams, which no picture uses
        devices.end_of_task()

    def _check_pinning(self, tell: Tell) -> None:
        gpus = (device for device in self._devices.values() if device.type != "cpu")
        faults = (staging(device).fault for device in gpus)
        if fault := next(filter(None, faults), None):
            limit = ", or raise the limit on locked memory (ulimit -l)"
            tell(
                Notice(
                    f"Host memory cannot be pinned ({fault}), so weights load and stream more "
                    f"slowly. Free some memory{limit if self._host.system == 'linux' else ''}."
                )
            )

    def _test_links(self, tell: Tell) -> None:
        """While the cards are empty. Routing keeps the verdicts."""
        with warnings.catch_warnings(record=True) as caught:
            check_links(self._devices.values())
        for warning in caught:
            if warning.category is CorruptLinkWarning:
                tell(Notice(str(warning.message)))

    @torch.no_grad()  # a new thread starts with gradients on
    def __call__(
        self,
        inputs: Prepared,
        prompt: str,
        seed: int,
        *,
        tile_vae: bool | None = None,
        previews: bool = False,
        tell: Tell = _ignore,
        stop: threading.Event | None = None,
    ) -> Drawn:
        """Raises StopRequested once ``stop`` is set. ``tile_vae`` overrides the plan's choice."""
        stop = stop or threading.Event()
        decodes = self._is_first or self._token_peers is not None

        def end_step(index: int) -> None:
            self._locks.release()
            stops = stop.is_set()
            if self._peers:
                stops = self._peers.agree_to_stop(stops, (seed, index))
            if stops:
                raise StopRequested

        with self._in_flight():
            pipe = self._prepare(inputs, self._plan.tile_vae if tile_vae is None else tile_vae)
            # Ranks stop together, after a step. A lone one stops at its next module.
            with (
                devices.own_streams(self._devices.values()),
                self._locks.picture(None if self._peers else stop) as holder,
                contextlib.ExitStack() as turn,
            ):
                started = devices.now()
                tell(Progress("Encoding the prompt"))
                kept = self._prompts.embeddings(pipe, inputs, prompt, self.loras.state, tell)
                if self._plan.encodes_ahead:
                    started += self._wait_for_turn(turn, stop, tell)
                # Every rank that shares the VAE must help to fit it.
                palette = self._fitted_palette() if previews and decodes else None
                self._locks.release()
                shown = palette if self._is_first else None
                drawing = Drawing(
                    self._stack,
                    inputs,
                    seed,
                    tell,
                    self._checks,
                    self._start_steps,
                    end_step,
                    shown,
                )
                if hooks := self.networks.hooks:
                    hooks.start_picture(is_guided="negative_prompt_embeds" in kept)
                embeddings = map_tensors(lambda tensor: tensor.to(self.home), kept)
                image = drawing.run(pipe, embeddings, decodes=decodes)
                self._locks.release()
                image = image if self._is_first else None
                return drawing.timed(image, started, holder.busy_seconds)

    def _wait_for_turn(
        self, turn: contextlib.ExitStack, stop: threading.Event, tell: Tell
    ) -> float:
        """Returns the seconds waited. Pictures that took turns at each step would both be late."""
        self._locks.release()
        since = devices.now()
        if not self._drawing.acquire(timeout=0):
            tell(Progress("Waiting for the picture before"))
            while not self._drawing.acquire(timeout=_POLL_SECONDS):
                if stop.is_set():
                    raise StopRequested
        turn.callback(self._drawing.release)
        turn.callback(self._locks.release)
        return devices.now() - since

    @contextlib.contextmanager
    def _in_flight(self) -> Iterator[None]:
        devices.make_current(self.home)
        self.drawing_threads.add(threading.get_ident())
        devices.start_of_task()
        try:
            yield
        finally:
            for state in self._picture_states:
                state.reset()
            with self._preparing:  # which a new picture passes before it takes a card
                self.drawing_threads.remove(threading.get_ident())
                if not self.drawing_threads:
                    self.networks.release_slots()

    def _prepare(self, inputs: Prepared, tile_vae: bool) -> Any:
        """Sets the state that pictures in flight share, and returns diffusers' pipeline."""
        with self._preparing:
            self.pipe.vae.use_tiling = tile_vae
            before = self.loras.state
            try:
                self.loras.apply(inputs.loras)
            finally:
                if self.loras.state != before:
                    self._finish_all()
                    self.networks.read_cells()
                    for modulation in self.networks.modulations:
                        modulation.forget()
            return self._pipes.drawing(inputs)

    def _finish_all(self) -> None:
        for device in self._devices.values():
            devices.finish(device)

    def _start_steps(self, timesteps: torch.Tensor) -> None:
        for modulation in self.networks.modulations:
            modulation.expect(timesteps)

    def _fitted_palette(self) -> Palette:
        if self._palette is None:
            self._palette = Palette(self.pipe, self._stack, self.home)
        return self._palette
