"""Runs a plan's real architectures on shapes alone, and counts what they take."""

import contextlib
import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cachetools
import torch
from PIL import Image
from safetensors.torch import save_file

from shardstudio import pipelines
from shardstudio.checkpoints import Selection
from shardstudio.checkpoints.loras import sizes
from shardstudio.checkpoints.loras.matching import Layers
from shardstudio.checkpoints.synthetic import full_size
from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.pipelines.pipeline import no_map
from shardstudio.planning import assumed
from shardstudio.planning.cost.profile import config_json
from shardstudio.requests.tasks import Control, DrawRequest, EditRequest, InpaintRequest, Lora
from shardstudio.runtime import virtual
from shardstudio.runtime.parallel.peers import Exchange, Peers
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.runtime.weights import files, loading
from shardstudio.settings import Hardware
from shardstudio.units import GIB, parse_cards
from shardstudio.worker.service import Channel
from tests import jobs
from tests.planning import traced

SILENT = Channel(lambda update: None, threading.Event())


def flux(*controlnets):
    return full_size(Selection("flux-dev", controlnets or ("union-pro-2",)))


def sdxl():
    return full_size(Selection("sdxl-inpaint"))


def sdxl_union():
    return full_size(Selection("sdxl-base", ("sdxl-union",)))


def blank(size):
    return Image.new("RGB", size)


def controlled(size, controls=1, **options):
    control = Control(image=blank(size), scale=0.7, end=1.0, mode=0)
    return DrawRequest(size=size, controls=(control,) * controls, **options)


def inpainting(size, **options):
    mask = Image.new("L", size, 255)
    return InpaintRequest(size=size, image=blank(size), mask=mask, strength=1, **options)


def editing(size, pictures=1, **options):
    shapes = [size, (600, 400), (300, 500)][:pictures]
    return EditRequest(size=size, images=tuple(map(blank, shapes)), **options)


def from_a_picture(size, controls=0, **options):
    return controlled(size, controls, init_image=blank(size), strength=1, **options)


def usual_request(stack, controls=1):
    """A function of the size and further options."""
    return functools.partial(controlled, controls=controls) if stack.controlnets else inpainting


def workload(stack, request, **options):
    """As the request's own pipeline states it."""
    pipeline = pipelines.pipeline_for(request.kind, stack)
    return replace(pipeline.workload(pipeline.prepare(request, stack, no_map), stack), **options)


@cachetools.cached({}, key=lambda part: (part.class_name, config_json(part.config)))
def built(part):
    return loading.build(part)


def lora_sizes(stack, shapes):
    if not shapes:
        return {}
    layouts = {name: files.layout_of(built(p)) for name, p in stack.networks.items()}
    return sizes.lora_sizes([Layers(stack, layouts).match("lora", shapes)])


def lora_shapes(stack, rank, mark):
    """On the denoiser's linear layers with the mark in their paths, and on CLIP's attention."""
    shapes = {}
    marks = {stack.denoiser: mark}
    if stack.networks["text_encoder"].class_name.startswith("CLIP"):
        marks["text_encoder"] = "_proj"
    for name, wanted in marks.items():
        for path, layer in built(stack.networks[name]).named_modules():
            if isinstance(layer, torch.nn.Linear) and wanted in path:
                shapes[f"{name}.{path}.lora_A.weight"] = rank, layer.in_features
                shapes[f"{name}.{path}.lora_B.weight"] = layer.out_features, rank
    return shapes


class LoneRank(Peers):
    """Stands for the other ranks, so that one can be counted in this process."""

    def __init__(self, plan, rank=0):
        super().__init__(rank, [arrangement.share for arrangement in plan.groups[0]])

    def sum(self, tensor):
        return tensor

    def start_gathering(self, own, counts, dim):
        return Exchange(torch.cat([own] * self.count, dim))

    def gather_objects(self, own):
        return [own] * self.count


def peaks(rig, folder):
    """By card, for the rig's first group. Its cards are just as large as the plan was told."""
    request = rig.request
    if rig.lora:
        path = folder / "lora.safetensors"
        save_file({key: torch.full(shape, 0.01).half() for key, shape in rig.lora.items()}, path)
        request = replace(request, loras=(Lora(str(path)),))
    in_flight, counted = min(rig.work.pictures, rig.plan.most_in_flight), {}
    draws = [
        jobs.draw(
            request,
            rig.stack,
            f"a cat {seed}",
            seed,
            tile_vae=rig.plan.tile_vae,
            previews=rig.work.previews,
        )
        for seed in range(in_flight + (in_flight > 1))
    ]
    if rig.plan.strategy == "sequence":  # its ranks need each other's prompt and modulation
        return _peaks_of_real_ranks(rig, *draws)
    ranks = len(rig.plan.groups[0])
    for rank in {0, ranks - 1}:
        pipeline = PlannedPipeline(
            rig.stack, rig.plan, rig.host, rig.hardware, rank=rank, weightless=True
        )
        pipeline.load(LoneRank(rig.plan, rank) if ranks > 1 else None)
        virtual.machine.reset_counters()  # of the link test, on empty cards
        with ThreadPoolExecutor(in_flight) as pool:
            list(pool.map(functools.partial(jobs.call, pipeline), draws))
        cards = pipeline.networks.cards
        counted |= {card: virtual.machine.cards[card].peak_bytes for card in cards}
    return counted


def _peaks_of_real_ranks(rig, task):
    host = replace(rig.host, simulated=True)
    with contextlib.closing(Deployment(None, rig.stack, host, rig.hardware, rig.plan)) as loaded:
        loaded.load(120)
        loaded.groups[0].run(task)
        memories = (item for report in loaded.groups[0].reports for item in report.memory.items())
        return {card: memory.peak_bytes for card, memory in memories}


class Counted:
    def __init__(self, stack, cards, size, controls=1, rank=0, job=None, **options):
        dtype = stack.family.half_precision
        self.hardware = Hardware(**{"strategy": "stages", "dtype": dtype, "reserve": GIB} | options)
        self.stack, self.job = stack, job or usual_request(stack, controls)
        self.host = assumed(parse_cards(cards), "vgpu")
        self.plan = self.planner(size).plan()
        self.pipeline = PlannedPipeline(
            stack, self.plan, self.host, self.hardware, rank=rank, weightless=True
        )
        has_halves = self.plan.strategy == "guidance"
        self.pipeline.load(LoneRank(self.plan, rank) if has_halves else None)
        self.weights = [card.allocated_bytes for card in virtual.machine.cards]

    def planner(self, size):
        work = workload(self.stack, self.job(size, steps=28, guidance=3.5))
        work = replace(work, pictures=1 + (self.hardware.prefer == "throughput"))
        return traced.planner(self.stack, work, self.host, self.hardware)

    def draw(self, size, steps=2):
        """Returns the forecast for this size, and the machine that counted it."""
        plan = self.planner(size).refit(self.plan)
        request = self.job(size, steps=steps, guidance=3.5)
        gc.collect()
        virtual.machine.reset_counters()
        prompt = f"a cat {size} {steps}"  # a new one, or its embedding would come from the cache
        jobs.call(self.pipeline, jobs.draw(request, self.stack, prompt, tile_vae=plan.tile_vae))
        return plan, virtual.machine
