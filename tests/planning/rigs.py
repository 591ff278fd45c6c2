"""Seeded random rigs of unequal cards, each with a random job, and its counted peaks."""

import contextlib
import random
from dataclasses import dataclass, replace
from functools import partial

from shardstudio.checkpoints import Selection, synthetic
from shardstudio.errors import DoesNotFit
from shardstudio.planning import MemorySaving, Workload, assumed
from shardstudio.settings import Hardware
from tests.planning import counting, traced

FEATURES = ("tensor", "guidance", "LoRA", "block cache", "in flight", "tiling", "streaming", "fp8")
# Each has a model, ControlNets and a request. Other rigs take Flux with controls, or SDXL.
JOBS = {
    "text": ("flux-dev", (), partial(counting.controlled, controls=0)),
    "idle ControlNet": ("flux-dev", ("union-pro",), partial(counting.controlled, controls=0)),
    "from a picture": ("flux-schnell", (), counting.from_a_picture),
    "picture and control": (
        "flux-dev",
        ("union-pro-2",),
        partial(counting.from_a_picture, controls=1),
    ),
    "Flux inpainting": ("flux-dev", (), counting.inpainting),
    "Fill": ("flux-fill", (), counting.inpainting),
    "Kontext": ("flux-kontext", (), counting.editing),
    "Kontext, 3 pictures": ("flux-kontext", (), partial(counting.editing, pictures=3)),
    "klein, text": ("klein-9b", (), partial(counting.controlled, controls=0)),
    "klein": ("klein-4b", (), counting.editing),
    "klein, 3 pictures": ("klein-9b", (), partial(counting.editing, pictures=3)),
    "SDXL, two controls": ("sdxl-base", ("sdxl-union",), partial(counting.controlled, controls=2)),
    "SDXL, picture and control": (
        "sdxl-base",
        ("sdxl-union",),
        partial(counting.from_a_picture, controls=1),
    ),
}
_SHORTER = {
    "transformer": {"num_layers": 3, "num_single_layers": 4},
    "text_encoder_2": {"num_layers": 2, "num_hidden_layers": 2},
    "text_encoder": {"num_hidden_layers": 2},
    "unet": {"transformer_layers_per_block": (1, 1, 2)},
    "vae": {"layers_per_block": 1},
}


def shortened(stack):
    """Full width, so every tensor has its real size, but few blocks, so it runs in a second."""
    networks = {}
    for name, part in stack.networks.items():
        changes = _SHORTER.get(name, {})
        if name.startswith("controlnet") and "unet" in stack.networks:
            changes = _SHORTER["unet"]
        elif name.startswith("controlnet"):
            changes = {
                "num_layers": 2,
                "num_single_layers": min(2, part.config["num_single_layers"]),
            }
        if part.class_name == "Qwen3Model":
            changes = {}  # the pipeline reads its 27th layer
        networks[name] = replace(part, config={**part.config, **changes})
    return replace(stack, networks=networks)


@dataclass
class Rig:
    stack: object
    request: object
    work: Workload
    host: object
    hardware: Hardware
    plan: object
    lora: dict

    @property
    def features(self):
        return {
            name
            for name, present in {
                self.plan.strategy: True,
                "LoRA": self.lora,
                "block cache": self.hardware.block_cache,
                "in flight": min(self.work.pictures, self.plan.most_in_flight) > 1,
                "tiling": self.plan.tile_vae,
                "streaming": self.plan.saving == MemorySaving.BLOCKS_STREAMED,
                "fp8": self.hardware.fp8,
            }.items()
            if present
        }

    def __str__(self):
        cards = [card.total_bytes >> 20 for card in self.host.cards]
        job = f"{self.stack.kind} {self.work.width}x{self.work.height} {self.hardware.dtype}"
        return f"{job}, {self.work.controls} controls, on {cards} MiB: {sorted(self.features)}"


def rig(seed, demo=False, job=None):
    """The seeds take the features in turn, so that a few of them cover all."""
    choose, features = random.Random(f"{job} {seed}" if job else seed), FEATURES
    if job:
        lacking = () if "SDXL" in job else ("guidance",)
        lacking += ("tensor", "block cache") if job.startswith(("klein", "SDXL")) else ()
        features = [feature for feature in FEATURES if feature not in lacking]
    wanted = features[seed % len(features)]
    while True:
        with contextlib.suppress(DoesNotFit):
            stack, make_request = _named_job(choose, job) if job else _usual_job(choose, demo)
            if wanted in (found := _rig(choose, demo, stack, make_request)).features:
                return found


def sequence_rig(seed, demo=False, job=None):
    choose = random.Random(f"sequence {job} {seed}")
    while True:
        with contextlib.suppress(DoesNotFit):
            stack, make_request = _named_job(choose, job) if job else _usual_job(choose, demo)
            return _rig(choose, demo, stack, make_request, "sequence")


def int8_rig(seed, job=None):
    choose = random.Random(f"int8 {job} {seed}")
    while True:
        with contextlib.suppress(DoesNotFit):
            stack, make_request = _named_job(choose, job) if job else _usual_job(choose, False)
            splits = stack.denoiser == "transformer" and seed % 3 == 2
            strategy = "sequence" if splits else "stages"
            return _rig(choose, False, stack, make_request, strategy, int8=True)


def _named_job(choose, job):
    model, nets, make_request = JOBS[job]
    stack = shortened(synthetic.full_size(Selection(model, nets)))
    if "is_distilled" in stack.options:  # the others run guidance as a second pass
        stack = replace(stack, options={"is_distilled": choose.random() < 0.7})
    return stack, make_request


def _usual_job(choose, demo):
    flux, controls = choose.random() < 0.65, 1
    if demo:
        stack = synthetic.demo("flux" if flux else "inpaint")
    elif flux:
        nets = choose.choice(
            [["union-pro-2"], ["union-pro"], ["xlabs-canny"], ["instantx-canny", "jasper-depth"]]
        )
        stack, controls = shortened(counting.flux(*nets)), len(nets)
    else:
        stack = shortened(counting.sdxl())
    controls = max(controls, choose.choice([1, 1, 2])) if flux else 0
    return stack, counting.usual_request(stack, controls)


def _rig(choose, demo, stack, make_request, strategy=None, int8=False):
    flux = stack.denoiser == "transformer"
    sides = range(32, 257, 16) if demo else range(256, 2049, 64)
    strategy = strategy or choose.choice(["stages", "stages", "tensor" if flux else "guidance"])
    may_cache = stack.family.has_block_cache and strategy in ("stages", "sequence")
    hardware = Hardware(
        strategy=strategy,
        dtype="float32" if demo else choose.choice(["bfloat16", "float16"]),
        int8=int8,
        fp8=choose.random() < 0.25,
        block_cache=0.1 if may_cache and choose.random() < 0.4 else 0.0,
    )
    lora = {}
    if choose.random() < 0.4:  # on all blocks, or as some trainers do, on one part of the model
        mark = choose.choice(["transformer_blocks", "single_" if flux else "up_blocks"])
        lora = counting.lora_shapes(stack, 4 if demo else 64, mark)
    request = make_request((choose.choice(sides), choose.choice(sides)), steps=3, guidance=3.5)
    work = counting.workload(
        stack,
        request,
        loras=counting.lora_sizes(stack, lora),
        previews=choose.random() < 0.5,
        pictures=choose.choice([1, 1, 3]) if strategy == "stages" else 1,
    )
    counts = {"tensor": [2, 4], "guidance": [2], "sequence": [2, 3]}
    count = choose.randint(1, 4) if strategy == "stages" else choose.choice(counts[strategy])
    roomy = traced.planner(stack, work, assumed([2**40] * count, "vgpu"), hardware).plan()
    most = max(gpu.peak_bytes for gpu in roomy.gpus) * choose.choice([0.4, 0.7, 1.2])
    host = assumed([int(most * choose.uniform(0.6, 1.4)) for _ in range(count)], "vgpu")
    if strategy == "sequence":  # faster cards get more tokens
        cards = (replace(card, flops=card.flops * choose.choice([1, 1, 3])) for card in host.cards)
        host = replace(host, cards=tuple(cards))
    plan = traced.planner(stack, work, host, hardware).plan()
    return Rig(stack, request, work, host, hardware, plan, lora)
