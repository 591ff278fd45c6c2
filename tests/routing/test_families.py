"""Stock pipelines of other families than Flux and SDXL give the one-device picture too."""

import random

import numpy as np
import pytest

from shardstudio.routing import route
from tests.pipelines import qwen_cases
from tests.routing import families
from tests.routing.families import draw
from tests.routing.helpers import assert_same, gpu, scatter, with_cut_denoiser

pytestmark = pytest.mark.filterwarnings("ignore::shardstudio.routing.RoutingWarning")
CONTROLLED = [families.sdxl_union, families.sd3_controlnet, families.qwen_controlnet]


@pytest.mark.parametrize("make", [*CONTROLLED, families.wan, families.z_image])
def test_a_device_map_and_random_placements(machine, make):
    pipe, chance = make(), random.Random(make.__name__)
    expected = draw(pipe)
    assert np.abs(draw(pipe, prompt="a dog") - expected).max() > 1e-4
    if make in CONTROLLED:
        assert np.abs(draw(pipe, controlnet_conditioning_scale=0.0) - expected).max() > 1e-2
    assert_same(draw(route(with_cut_denoiser(make()))), expected)
    for strict in (False, True, True):
        assert_same(draw(route(scatter(pipe, chance), strict=strict)), expected)


@pytest.mark.parametrize("name", ["krea-raw", "qwen21-edit", "z-image-union-2"])
def test_models_that_join_their_streams_before_their_blocks(machine, name):
    case, chance = qwen_cases.CASES[name], random.Random(name)
    pipe = case.make_pipe()
    expected = case.stock(pipe)
    for strict in (False, True):
        assert abs(case.stock(route(scatter(pipe, chance), strict=strict)) - expected).max() <= 1


@pytest.mark.parametrize("knows_its_state", [True, False])
def test_a_video_vae_keeps_its_earlier_frames_across_a_cut(machine, knows_its_state):
    pipe = families.wan()
    expected = draw(pipe, num_frames=9)
    pipe.to(gpu(0)).vae.decoder.up_blocks[1:].to(gpu(1))
    if not knows_its_state:
        pipe.vae._skip_keys = None
    assert_same(draw(route(pipe), num_frames=9), expected)
