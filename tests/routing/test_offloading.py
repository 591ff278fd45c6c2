"""diffusers' ways of offloading keep working under ``route``, in either order."""

import numpy as np
import pytest
import torch

from shardstudio.routing import placement, route
from tests import tiny
from tests.routing.helpers import assert_same, gpu, networks, run

pytestmark = pytest.mark.parametrize("is_routed_first", [False, True])
GROUPS = [{"offload_type": "leaf_level"}, {"num_blocks_per_group": 2}]


def offloaded(pipe, offload, is_routed_first):
    for step in (route, offload) if is_routed_first else (offload, route):
        step(pipe)
    return pipe


@pytest.mark.filterwarnings("error::shardstudio.routing.RoutingWarning")
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_accelerates_offloading(detected, method, is_routed_first):
    stock, pipe = tiny.flux("union", "singles"), tiny.flux("union", "singles")
    offloaded(pipe, lambda pipe: getattr(pipe, method)(device="vgpu:1"), is_routed_first)
    assert_same(run(pipe), run(stock))
    assert detected.cards[1].flops
    assert not any(weight.device == gpu(1) for m in networks(pipe) for weight in m.parameters())
    lora = tiny.lora(stock)
    for each in (stock, pipe):
        each.load_lora_weights(dict(lora))
    assert_same(run(pipe), run(stock))


@pytest.mark.filterwarnings("ignore::shardstudio.routing.RoutingWarning")  # before it is offloaded
@pytest.mark.parametrize("groups", GROUPS)
def test_a_group_offloaded_model_counts_as_on_its_gpu(machine, groups, is_routed_first):
    """It moves weights by assigning to ``.data``, so only a real GPU can run it."""

    def offload(pipe):
        pipe.transformer.enable_group_offload(gpu(1), **groups)

    pipe = tiny.flux()
    pipe.controlnet.to(gpu(0))
    offloaded(pipe, offload, is_routed_first)
    rows = [row for row in placement(pipe).rows if row.path.startswith("transformer")]
    assert [row[:2] for row in rows] == [("transformer", "offloaded, runs on vgpu:1")]
    assert pipe._execution_device == gpu(1)


@pytest.mark.cuda
@pytest.mark.parametrize("groups", GROUPS)
def test_group_offloading_on_a_real_gpu(groups, is_routed_first):
    def offload(pipe):
        pipe.enable_group_offload(torch.device("cuda"), **groups)

    pipe = tiny.flux()
    expected = run(pipe)
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual = run(offloaded(pipe, offload, is_routed_first))
    np.testing.assert_allclose(actual, expected, atol=1 / 255)
