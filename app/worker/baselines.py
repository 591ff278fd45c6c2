"""Stock diffusers, placed in the ways that people use without this app."""

import collections
import time
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from diffusers import FluxPipeline

from app.protocol import Baseline, Draw, Drawn, Report
from app.worker import devices, loading, pipelines
from app.worker.service import Channel, Service

_SPLIT = ("transformer", "text_encoder_2")  # what people load with device_map="auto"


class StockPipeline(Service):
    def __init__(self, setup: Baseline) -> None:
        self._setup, self._recipe = (
            setup,
            pipelines.recipe("inpaint" if setup.stack.kind == "sdxl" else "flux"),
        )
        self._plain = setup.name == "device-map"  # it fails with a ControlNet
        cards = [card.index for card in setup.host.cards][: None if self._plain else 1]
        self._cards = cards
        devices.activate(setup.host, cards)
        self._devices = [torch.device(setup.host.device(card)) for card in cards]

    def report(self) -> Report:
        return Report(devices.memory(self._setup.host, self._cards))

    def start(self, channel: Channel) -> None:
        stack = self._setup.stack
        parts = {name: loading.helper(part) for name, part in stack.helpers.items()}
        for name in stack.networks:
            if not (self._plain and name in stack.controlnets):
                parts[name] = self._network(name)
        self.pipe = FluxPipeline(**parts) if self._plain else self._recipe.assemble(stack, parts)
        self.pipe.set_progress_bar_config(disable=True)
        if self._setup.name == "cpu-offload":
            self.pipe.enable_model_cpu_offload(device=self._devices[0])

    def _network(self, name: str) -> Any:
        part = self._setup.stack.networks[name]
        # Without the app's casts at the VAE, all parts must have the denoiser's precision.
        dtype = getattr(torch, self._setup.dtypes[self._setup.stack.denoiser])
        model = loading.build(part)
        places = {
            "": torch.device("cpu") if self._setup.name == "cpu-offload" else self._devices[0]
        }
        if self._plain and name in _SPLIT:
            # Equal shares of the bytes, with the room that accelerate keeps for the largest layer.
            total = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
            room = dict.fromkeys(
                range(len(self._devices)), int(total * (1 / len(self._devices) + 0.1))
            )
            dealt = infer_auto_device_map(
                model, room | {len(room) - 1: total}, list(model._no_split_modules), dtype
            )
            places = {path: self._devices[index] for path, index in dealt.items()}

        def spot_of(key: str) -> loading.Spot:
            return loading.Spot(places[loading.owner_path(key, places)], dtype)

        collections.deque(loading.fill(name, part, model, spot_of), maxlen=0)
        if len(set(places.values())) > 1:
            dispatch_model(
                model, {path: str(d) for path, d in places.items()}, str(self._devices[0])
            )
        return model

    @torch.no_grad()
    def run(self, task: Draw, channel: Channel) -> Drawn:
        pipe, stack, request = self.pipe, self._setup.stack, task.request
        assert request.size is not None
        devices.make_current(self._devices[0])
        times: list[float] = []

        def mark(*_: Any) -> dict[str, Any]:
            for device in self._devices:
                devices.finish(device)
            times.append(time.monotonic())
            return {}

        embeddings = self._recipe.encode(pipe, stack, self._recipe.texts(task))
        pipelines.on_loop_start(pipe, mark)
        image = pipe(
            **({} if self._plain else self._recipe.arguments(pipe, stack, task)),
            **embeddings,
            **pipelines.common_arguments(task),
            callback_on_step_end=mark,
        ).images[0]
        return Drawn(image, denoising_span=(times[0], times[-1]))
