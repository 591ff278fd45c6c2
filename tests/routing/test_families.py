"""Families for which routing has no code of its own give the one-device picture too."""

import random

import numpy as np
import pytest

from app.routing import route
from tests.routing import families
from tests.routing.families import draw
from tests.routing.helpers import assert_same, scatter, with_cut_denoiser

pytestmark = pytest.mark.filterwarnings("ignore::app.routing.RoutingWarning")
CONTROLLED = [families.sdxl_union, families.sd3_controlnet, families.qwen_controlnet]


@pytest.mark.parametrize("make", [*CONTROLLED, families.wan, families.z_image])
def test_a_device_map_and_random_placements(machine, make):
    pipe, chance = make(), random.Random(make.__name__)
    expected = draw(pipe)
    assert np.abs(draw(pipe, prompt="a dog") - expected).max() > 1e-4
    if make in CONTROLLED:
        assert np.abs(draw(pipe, controlnet_conditioning_scale=0.0) - expected).max() > 1e-2
    assert_same(draw(route(with_cut_denoiser(make()))), expected)
    for _ in range(3):
        assert_same(draw(route(scatter(pipe, chance))), expected)
