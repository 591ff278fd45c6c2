"""Copies that a pipeline or a callback makes itself, where every direct copy arrives as zeros."""

import itertools

import pytest
import torch

from shardstudio.routing import bridge_devices, link_is_sound, route
from tests import tiny
from tests.routing import families
from tests.routing.helpers import assert_same, gpu, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _corrupt(machine):
    machine.corrupt_links.update(itertools.permutations(range(3), 2))


@pytest.mark.parametrize("via_host", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_klein_gets_the_statistics_of_a_vae_that_was_moved_after_route(strict, via_host):
    pipe = tiny.klein()
    expected = run(pipe)
    route(pipe.to(gpu(0)), strict=strict, via_host=via_host)
    pipe.vae.cpu().to(gpu(1))
    assert_same(run(pipe), expected)
    assert pipe.vae.bn.running_mean.device == gpu(1)


def assigned(source, there):
    there[:] = source
    return there


COPIES = {
    "to": lambda source, there: source.to(there.device, torch.float64),
    "to by name": lambda source, there: source.to(device=there.device),
    "to a tensor": lambda source, there: source.to(there),
    "type_as": lambda source, there: source.type_as(there),
    "as_tensor": lambda source, there: torch.as_tensor(data=source, device=there.device),
    "copy_": lambda source, there: there.copy_(source),
    "assignment": assigned,
}


@pytest.mark.parametrize("name", COPIES)
def test_every_way_to_copy_goes_round_the_link(name):
    values = torch.rand(2, 3)
    source, there = values.to(gpu(0)), torch.ones(2, 3, device=gpu(1))
    assert not COPIES[name](source, there).any()
    assert not link_is_sound(gpu(0), gpu(1))
    with bridge_devices():
        copy = COPIES[name](source, there)
        assert source.to(torch.float64).device == gpu(0)
    assert copy.device == gpu(1)
    assert torch.equal(copy.cpu().float(), values)


def test_a_callback_is_right_beside_a_compiled_denoiser():
    def there_and_back(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"].to(gpu(0)).to(gpu(1)).cpu()}

    pipe = families.short_flux()
    expected = run(pipe)
    pipe.vae.to(gpu(0))
    pipe.text_encoder.to(gpu(1))
    pipe.transformer.compile(backend="eager", fullgraph=True)
    try:
        assert_same(run(route(pipe, home="cpu"), callback_on_step_end=there_and_back), expected)
    finally:
        torch.compiler.reset()
