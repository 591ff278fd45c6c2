"""A planned pipeline is built and called in this process, with no worker."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from shardstudio.checkpoints import Selection, resolve
from shardstudio.errors import StopRequested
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


def test_the_next_prompt_is_encoded_while_a_picture_is_drawn_and_its_steps_wait(models):
    stack, host = resolve(Selection(str(models / "flux"))), assumed([2**28] * 2, "vgpu")
    pins = {"transformer": 0, "vae": 0, "text_encoder": 1, "text_encoder_2": 1}
    hardware, work = Hardware(strategy="stages", pin=pins), Workload(32, 32, controls=0)
    plan = traced.planner(stack, work, host, hardware).plan()
    pipeline = PlannedPipeline(stack, plan, host, hardware)
    pipeline.load()
    inputs = jobs.draw(jobs.flux(size=(32, 32), controls=()), stack).inputs
    order, waiting, stop, later = [], threading.Semaphore(0), threading.Event(), []
    encoder = pipeline.networks.models["text_encoder_2"]
    encoder.register_forward_hook(lambda *_: order.append("encoded"))

    def tell(name, update):
        if update.stage.startswith("Waiting"):
            order.append(name)
            waiting.release()
        if update.stage == "Denoising" and update.done:
            order.append(f"{name} {update.done}")
        if order[-1:] == ["cat 1"] and name == "cat":
            for prompt, own_stop in (("dog", None), ("fox", stop)):
                later.append(pool.submit(draw, prompt, own_stop))
                assert waiting.acquire(timeout=60)
            stop.set()
            assert isinstance(later[1].exception(timeout=60), StopRequested)

    def draw(prompt, stop=None):
        return pipeline(inputs, prompt, 0, tell=functools.partial(tell, prompt), stop=stop).image

    with ThreadPoolExecutor(2) as pool:
        draw("cat")
    assert (plan.encodes_ahead, plan.most_in_flight) == (True, 2)
    assert (
        " / ".join(order)
        == "encoded / cat 1 / encoded / dog / encoded / fox / cat 2 / dog 1 / dog 2"
    )
    assert later[0].result() == draw("dog")
