"""A planned pipeline is built and called in this process, with no worker."""

from shardstudio.checkpoints import Selection, resolve
from shardstudio.planning import Workload, assumed
from shardstudio.runtime import virtual
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.settings import Hardware
from tests import jobs
from tests.planning import traced


def test_it_draws_stock_diffusers_picture_on_two_cards(models):
    stack = resolve(Selection(str(models / "flux"), (str(models / "plain"),)))
    host = assumed([2**28] * 2, "vgpu")
    hardware = Hardware(strategy="stages", pin={"transformer": 0, "controlnet": 1})
    plan = traced.planner(stack, Workload(32, 32, controls=1), host, hardware).plan()
    inputs = jobs.draw(jobs.flux(size=(32, 32)), stack).inputs

    pipeline = PlannedPipeline(stack, plan, host, hardware)
    pipeline.load()
    for seed in (0, 1):
        image = pipeline(inputs, "a cat", seed).image
        assert jobs.difference(jobs.pixels(image), jobs.usual(seed=seed)) <= 1
    assert [card.flops > 0 for card in virtual.machine.cards] == [True, True]
