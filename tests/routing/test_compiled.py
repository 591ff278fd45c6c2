"""``torch.compile`` under ``route``. Dynamo cannot trace a virtual GPU, so what is compiled stays
on the CPU.
"""

import pytest
import torch

from shardstudio.routing import RoutingError, route, runs_on
from tests.routing import families
from tests.routing.helpers import assert_same, gpu, run

pytestmark = pytest.mark.filterwarnings("ignore::shardstudio.routing.RoutingWarning")
ONE_GRAPH = {"backend": "eager", "fullgraph": True}


def whole(pipe):
    pipe.transformer = torch.compile(pipe.transformer, **ONE_GRAPH)


def blocks(pipe):
    for block in pipe.transformer.single_transformer_blocks:
        runs_on(block, "cpu:1")  # which routing takes for another device, and so hooks each block
    pipe.transformer.compile_repeated_blocks(**ONE_GRAPH)


def method(pipe):
    pipe.transformer.forward = torch.compile(pipe.transformer.forward, **ONE_GRAPH)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("steps", [(route, whole), (blocks, route), (route, method)])
def test_a_denoiser_compiles_without_a_break_beside_other_devices(machine, steps):
    pipe = families.short_flux()
    expected = run(pipe)
    pipe.vae.to(gpu(0))
    route(pipe, home="cpu")
    for step in steps:
        step(pipe)
    assert_same(run(pipe), expected)


def test_what_only_the_bridge_repairs_is_refused_by_name(machine):
    def shift(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] + torch.ones(16, device=gpu(1))}

    pipe = families.flux().to(gpu(0))
    pipe.vae.to("cpu").decoder.compile(**ONE_GRAPH)
    with pytest.raises(RoutingError, match="nothing is compiled, and vae is"):
        run(route(pipe), callback_on_step_end=shift)
