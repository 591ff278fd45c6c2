"""Stock diffusers, placed in the ways that people use without this app."""

import itertools
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map

from shardstudio.events import Drawn
from shardstudio.protocol import Baseline, Draw, Report
from shardstudio.runtime import devices, families, pipelines
from shardstudio.runtime.weights import loading
from shardstudio.worker.service import Channel, Service

_SPLIT = ("transformer", "text_encoder_2")  # what people load with device_map="auto"


class StockPipeline(Service):
    def __init__(self, setup: Baseline) -> None:
        self._setup, self._splits = setup, setup.name == "device-map"
        cards = [card.index for card in setup.host.cards]
        self._cards = cards if self._splits else cards[:1]
        devices.activate(setup.host, self._cards)
        self._devices = [torch.device(setup.host.device(card)) for card in self._cards]

    def report(self) -> Report:
        return Report(devices.memory(self._setup.host, self._cards))

    def start(self, channel: Channel) -> None:
        stack = self._setup.stack
        parts = {name: loading.helper(part) for name, part in stack.helpers.items()}
        parts |= {name: self._network(name) for name in stack.networks}
        self.pipes = pipelines.Pipes(stack, parts, self._place, is_stock=True)
        for device in self._devices:
            devices.finish(device)
        devices.end_of_task()

    def _place(self, pipe: Any) -> None:
        if self._setup.name == "cpu-offload":
            pipe.enable_model_cpu_offload(device=self._devices[0])

    def _network(self, name: str) -> Any:
        part = self._setup.stack.networks[name]
        # Without the app's casts at the VAE, all parts must have the denoiser's precision.
        dtype = getattr(torch, self._setup.dtypes[self._setup.stack.denoiser])
        model = loading.build(part)
        offloads = self._setup.name == "cpu-offload"
        places = {"": torch.device("cpu") if offloads else self._devices[0]}
        if self._splits and name in _SPLIT:
            # Equal shares of the bytes, with the room that accelerate keeps for the largest layer.
            total = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
            count = len(self._devices)
            room = dict.fromkeys(range(count), int(total * (1 / count + 0.1)))
            room[count - 1] = total  # the last card takes what is left
            dealt = infer_auto_device_map(model, room, list(model._no_split_modules), dtype)
            places = {path: self._devices[index] for path, index in dealt.items()}

        def spot_of(key: str) -> loading.Spot:
            return loading.Spot(places[loading.owner_path(key, places)], dtype)

        loading.fill(part, model, spot_of)
        if len(set(places.values())) > 1:
            device_map = {path: str(device) for path, device in places.items()}
            dispatch_model(model, device_map, str(self._devices[0]))
        return model

    @torch.no_grad()
    def run(self, task: Draw, channel: Channel) -> Drawn:
        pipe, stack = self.pipes.drawing(task.inputs), self._setup.stack
        family = families.runtime_of(stack.family)
        devices.make_current(self._devices[0])
        times: list[float] = []
        started = devices.start_of_task()

        def mark(*_: Any) -> dict[str, Any]:
            for device in self._devices:
                devices.finish(device)
            times.append(devices.now())
            return {}

        texts = family.texts(stack, task.inputs, task.prompt)
        embeddings = family.encode(pipe, stack, texts, task.inputs)
        pipelines.on_loop_start(pipe, mark)
        image = pipe(
            **pipelines.call_arguments(pipe, stack, task.inputs, task.seed),
            **embeddings,
            callback_on_step_end=mark,
        ).images[0]
        return Drawn(
            image,
            denoising_span=(times[0], times[-1]),
            step_seconds=tuple(end - start for start, end in itertools.pairwise(times)),
            whole_span=(started, devices.end_of_task()),
        )
