"""Routing's rule, on random scripts: with ``route`` anywhere in it, a script gives the picture
that it gives on one device.

``SCRIPTS=500 pytest tests/routing/test_scripts.py`` tries more of them.
"""

import os
import random

import numpy as np
import pytest

from shardstudio.routing import route, unroute
from tests.routing.additions import ADDITIONS, CACHES, PIPELINES, Script
from tests.routing.helpers import (
    assert_same,
    denoiser,
    dispatch,
    gpu,
    networks,
    scatter,
    with_cut_denoiser,
)

pytestmark = pytest.mark.filterwarnings("ignore::shardstudio.routing.RoutingWarning")
PAIRS = [(name, addition) for name, (_, added) in PIPELINES.items() for addition in added]


def apart(pipe, chance):
    for model in networks(pipe):
        model.to(gpu(chance.randrange(4)))


def mapped(pipe, chance):
    """The denoiser and the first text encoder each have a device map."""
    apart(pipe, chance)
    for model in (denoiser(pipe), pipe.text_encoder):
        if model is not None:
            first, second = chance.sample(["vgpu:0", "vgpu:1", "vgpu:2"], 2)
            dispatch(model, chance.random(), first, second)


PLACEMENTS = {
    "one gpu": lambda pipe, _: pipe.to(gpu(1)),
    "apart": apart,
    "device map": mapped,
    "cut denoiser": lambda pipe, chance: with_cut_denoiser(pipe, share=chance.random()),
    "scattered": lambda pipe, chance: scatter(pipe, chance, depths=(0, 1, 2)),
}
# These exclude each other, or fail in the other order, without route too.
EXCLUSIVE = [
    set(CACHES),
    {"gguf", "layerwise casting"},  # the stand-in for a GGUF weight cannot be cast
    {"dropped encoder", "emptied encoder"},
]
BEFORE = [
    ("lora", "layerwise casting"),
    ("layerwise casting", "ip-adapter"),
    ("gguf", "lora"),
    ("fused projections", "gguf"),
    ("fused projections", "ip-adapter"),
    ("fused projections", "layerwise casting"),
    ("place", "emptied encoder"),
    ("place", "gguf"),  # on a virtual GPU they cannot be moved
]
# Unrouted, encoding and drawing fail on a split model, and the loaders undo its placement.
NEED_ROUTING = {"lora", "ip-adapter", "dropped encoder", "emptied encoder", "draw"}
MORE_STEPS = [("unroute", "route"), ("unroute", "route"), ("route", "draw")]


def random_script(seed):
    """Each pipeline and addition takes its turn, beside up to three other additions."""
    chance = random.Random(seed)
    name, addition = PAIRS[seed % len(PAIRS)]
    added = [addition]
    for other in chance.choices(PIPELINES[name][1], k=3):
        if other not in added and all(len(group & {*added, other}) < 2 for group in EXCLUSIVE):
            added.append(other)
    steps = [*added, "place", "route", *chance.choice(MORE_STEPS)]
    # The first round cuts the denoiser. Later ones take any placement.
    placement = chance.choice(list(PLACEMENTS)[-3:] if seed < len(PAIRS) else list(PLACEMENTS))
    encodes_ahead = any(addition.endswith("encoder") for addition in added)  # perhaps on the CPU
    while True:
        chance.shuffle(steps)
        if is_in_order(steps, needs_routing=placement != "one gpu" or encodes_ahead):
            return name, placement, steps


def is_in_order(steps, needs_routing):
    present = [pair for pair in BEFORE if set(pair) <= set(steps)]
    if any(steps.index(first) > steps.index(second) for first, second in present):
        return False
    is_routed = is_placed = False
    for step in [*steps, "draw"]:
        if step in NEED_ROUTING and is_placed and needs_routing and not is_routed:
            return False
        if step == "unroute" and not is_routed:
            return False
        is_routed = {"route": True, "unroute": False}.get(step, is_routed)
        is_placed = is_placed or step == "place"
    return True


def play(name, steps, actions):
    script = Script(PIPELINES[name][0]())
    for step in steps:
        if step in actions:
            actions[step](script)
    return script.draw()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCRIPTS", len(PAIRS) + 10))))
def test_any_order_on_any_placement(machine, seed):
    name, placement, steps = random_script(seed)
    print(name, placement, steps)
    one_device = ADDITIONS | {"draw": Script.draw}
    several = one_device | {
        "place": lambda script: PLACEMENTS[placement](script.pipe, random.Random(seed)),
        "route": lambda script: route(script.pipe),
        "unroute": lambda script: unroute(script.pipe),
    }
    expected = play(name, steps, one_device)
    assert np.isfinite(expected).all()
    assert_same(play(name, steps, several), expected)


@pytest.mark.usefixtures("detected")
@pytest.mark.parametrize("name", ["flux controlnet", "sdxl"])
@pytest.mark.parametrize("adapter", ["lora", "ip-adapter"])
def test_an_adapter_loaded_between_the_device_map_and_route(name, adapter):
    steps = ["place", adapter, "route"]
    several = ADDITIONS | {
        "place": lambda script: mapped(script.pipe, random.Random(1)),
        "route": lambda script: route(script.pipe),
    }
    assert_same(play(name, steps, several), play(name, steps, ADDITIONS))
