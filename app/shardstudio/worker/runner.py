"""Loads one rank of a plan, and draws pictures with diffusers' own pipeline."""

import functools
import threading
import warnings
from typing import Any

import torch

from shardstudio.events import Notice, Progress
from shardstudio.planning import precision
from shardstudio.planning.cost.vae import tile_size
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.protocol import LINKING, Draw, Drawn, Load, Report, Share
from shardstudio.routing import CorruptLinkWarning, route
from shardstudio.routing.links import check_links
from shardstudio.runtime import devices, families, previews
from shardstudio.runtime.block_cache import BlockCache
from shardstudio.runtime.checks import Checks
from shardstudio.runtime.compile import compile_blocks
from shardstudio.runtime.device_locks import DeviceLocks
from shardstudio.runtime.early_residuals import EarlyResiduals
from shardstudio.runtime.loras import Loras
from shardstudio.runtime.parallel import hooks_of
from shardstudio.runtime.parallel.peers import Peers, connect
from shardstudio.runtime.pipelines import Pipes
from shardstudio.runtime.placed import PlacedNetworks
from shardstudio.runtime.prompts import Prompts
from shardstudio.runtime.weights import loading
from shardstudio.runtime.weights.upload import staging
from shardstudio.worker.drawing import Drawing
from shardstudio.worker.service import Channel, Service, StopRequested


class Runner(Service):
    def __init__(self, setup: Load, *, weightless: bool = False) -> None:
        self._setup = setup
        self.networks = PlacedNetworks(setup)
        cards = self.networks.cards
        devices.activate(setup.host, cards, weightless=weightless)
        self.most_at_once = len(cards) + 1
        self._devices = {card: self.networks.device(card) for card in cards}
        self._home = self._devices[self.networks.arrangement.home]
        self._locks = DeviceLocks(self._devices)
        self._peers: Peers | None = None
        self._token_peers: Peers | None = None  # the same, if the tokens are split between them
        self._block_cache = BlockCache()
        self._residuals = EarlyResiduals(self._locks, setup.hardware.via_host)
        self._palette: previews.Palette | None = None
        self._preparing = threading.Lock()
        self._checks = Checks(precision.has_bfloat16(setup.host.selected(setup.hardware)))
        self._drawing: set[int] = set()  # threads
        self._alone = True

    def report(self) -> Report:
        return Report(devices.memory(self._setup.host, self._devices), self.networks.cells)

    def share(self, share: Share) -> None:
        self._alone = share.alone
        own = {card: size for card, size in share.limit_bytes.items() if card in self._devices}
        devices.limit_memory(self._setup.host, own)
        if not share.alone:  # even in mid-picture, since a lower limit frees nothing by itself
            devices.release_cache(self._setup.host)

    def after_task(self) -> None:
        if not (self._alone or self._drawing):
            devices.release_cache(self._setup.host)

    def start(self, channel: Channel) -> None:
        setup, stack, hardware = self._setup, self._setup.stack, self._setup.hardware
        if setup.store:
            channel.send(Progress(LINKING))
            self._peers = connect(setup, self._home)
            if STRATEGIES[setup.plan.strategy].splits_tokens:
                self._token_peers = self._peers
        elif not hardware.via_host:
            self._test_links(channel)
        budgets = {card.index: setup.host.budget_bytes(card, hardware) for card in setup.host.cards}
        self.share(Share(budgets, alone=True))
        channel.send(Progress("Loading"))
        self._check_pinning(channel)
        helpers = {name: loading.helper(part) for name, part in stack.helpers.items()}
        hooks = hooks_of(setup.plan.strategy, self._peers) if self._peers else None
        self.networks.load(hooks, self._locks, channel.meter("Loading"))
        models, denoiser = self.networks.models, self.networks.models[stack.denoiser]
        # Strict, as the forecast counts only the copies between modules.
        place = functools.partial(route, via_host=hardware.via_host, home=self._home, strict=True)
        self._pipes = Pipes(stack, models | helpers, self._home, place)
        vae = models["vae"]
        self._checks.guard_vae(vae, self.networks.dtype("vae"))
        vae.tile_sample_min_size = tile_size(vae.config)
        vae.tile_latent_min_size = vae.tile_sample_min_size // stack.vae_scale
        for name in (stack.denoiser, *stack.controlnets) if hardware.compile else ():
            compile_blocks(models[name], families.half_of(stack.family).BLOCKS)
        if hardware.block_cache and stack.family.has_block_cache:
            controlnet = self._pipes.parts.get("controlnet")
            self._block_cache.install(
                denoiser, controlnet, hardware.block_cache, hardware.via_host, self._token_peers
            )
        if setup.plan.mode.control_beside:
            self._residuals.install([models[name] for name in stack.controlnets], denoiser)
        self.pipe = self._pipes.basic  # routed last, so that routing wraps all of the above
        self._loras = Loras(self.networks, stack, self._home)
        self._prompts = Prompts(self.pipe, stack, self._checks, self._token_peers)
        self._finish_all()
        devices.release_cache(setup.host)  # of the default streams, which no picture uses
        devices.end_of_task()

    def _check_pinning(self, channel: Channel) -> None:
        gpus = (device for device in self._devices.values() if device.type != "cpu")
        if fault := next(filter(None, (staging(device).fault for device in gpus)), None):
            channel.send(
                Notice(
                    f"Host memory cannot be pinned ({fault}), so weights load and stream more "
                    "slowly. Free some memory, or raise the limit on locked memory (ulimit -l)."
                )
            )

    def _test_links(self, channel: Channel) -> None:
        """While the cards are empty. Routing keeps the verdicts."""
        with warnings.catch_warnings(record=True) as caught:
            check_links(self._devices.values())
        for warning in caught:
            if warning.category is CorruptLinkWarning:
                channel.send(Notice(str(warning.message)))

    @torch.no_grad()  # a new thread starts with gradients on
    def run(self, task: Draw, channel: Channel) -> Drawn:
        def check_stop() -> None:
            if channel.stop.is_set() and not self._peers:  # ranks stop together, after a step
                raise StopRequested

        devices.make_current(self._home)
        self._drawing.add(threading.get_ident())
        devices.start_of_task()
        try:
            pipe = self._prepare(task)
            with (
                devices.own_streams(self._devices.values()),
                self._locks.picture(check_stop) as holder,
            ):
                return self._draw(pipe, task, channel, holder.busy_seconds)
        finally:
            self._block_cache.reset()
            self._residuals.reset()
            with self._preparing:  # which a new picture passes before it takes a card
                self._drawing.remove(threading.get_ident())
                if not self._drawing:
                    self.networks.release_slots()

    def _prepare(self, task: Draw) -> Any:
        """Sets the state that pictures in flight share, and returns the task's pipeline."""
        with self._preparing:
            self.pipe.vae.use_tiling = task.tile_vae
            before = self._loras.state
            try:
                self._loras.apply(task.inputs.loras)
            finally:
                if self._loras.state != before:
                    self._finish_all()
                    self.networks.read_cells()
                    for modulation in self.networks.modulations:
                        modulation.forget()
            return self._pipes.drawing(task.inputs)

    def _finish_all(self) -> None:
        for device in self._devices.values():
            devices.finish(device)

    def _draw(
        self, pipe: Any, task: Draw, channel: Channel, busy_seconds: dict[int, float]
    ) -> Drawn:
        started, is_first = devices.now(), self._setup.rank == 0
        decodes = is_first or self._token_peers is not None
        channel.send(Progress("Encoding the prompt"))
        kept = self._prompts.embeddings(task, self._loras.state, channel)
        palette = self._fitted_palette() if task.previews and decodes else None
        self._locks.release()
        encoded = devices.now()
        end_step = functools.partial(self._end_step, task, channel)
        drawing = Drawing(task, channel, self._start_steps, end_step, palette if is_first else None)
        embeddings = {name: tensor.to(self._home) for name, tensor in kept.items()}
        image = drawing.run(pipe, embeddings, self._checks, decodes=decodes)
        self._locks.release()
        span = drawing.loop_started, drawing.loop_ended
        phases = {
            "text": encoded - started,
            "VAE encode": span[0] - encoded,
            "denoise": span[1] - span[0],
            "VAE decode": devices.now() - span[1],
        }
        return Drawn(
            image if is_first else None,
            phases,
            dict(busy_seconds),
            span,
            tuple(drawing.step_seconds),
            whole_span=(started, devices.end_of_task()),
        )

    def _start_steps(self, timesteps: torch.Tensor) -> None:
        for modulation in self.networks.modulations:
            modulation.expect(timesteps)

    def _fitted_palette(self) -> previews.Palette:
        if self._palette is None:
            self._palette = previews.Palette(self.pipe, self._setup.stack, self._home)
        return self._palette

    def _end_step(self, task: Draw, channel: Channel, index: int) -> None:
        self._locks.release()
        wish = channel.stop.is_set()
        if self._peers.agree_to_stop(wish, (task.seed, index)) if self._peers else wish:
            raise StopRequested
