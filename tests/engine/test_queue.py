from dataclasses import dataclass

import pytest

from app.engine.fair_queue import PATIENCE, FairQueue
from app.errors import BadInput
from app.events import Cancelled
from app.requests import Lora
from app.settings import Hardware, Limits
from tests import jobs
from tests.jobs import ending, pictures


@dataclass(eq=False)
class Waiting:
    visitor: str
    models: str
    pending: range


def order(*waiting, loaded=("flux",)):
    queue = FairQueue()
    for visitor, models, count in waiting:
        queue.add(Waiting(visitor, models, range(count)))
    return "".join(job.visitor for job in queue.upcoming(loaded))


def test_visitors_take_turns_however_much_they_queue():
    assert (
        order(("a", "flux", 3), ("a", "flux", 2), ("b", "flux", 2), ("c", "flux", 1)) == "abcabaaa"
    )


def test_the_loaded_model_goes_first_but_starves_nobody():
    assert order(("a", "sdxl", 1), ("b", "flux", 2), ("c", "sdxl", 1)) == "bbac"
    assert order(("a", "sdxl", 1), ("b", "flux", 50)).index("a") == PATIENCE


def test_a_waiting_job_knows_its_place_and_can_be_cancelled(engines):
    engine = engines(1, settings={"limits": Limits(max_queue=4, max_visitor_queue=2)})
    pictures(engine.submit(jobs.flux()))
    first = engine.submit(jobs.flux(steps=150), "a")
    jobs.wait_until(lambda: first.running)
    second, third = engine.submit(jobs.flux(), "b"), engine.submit(jobs.flux(), "b")
    places = [engine.standing(job) for job in (second, third)]
    assert [place.position for place in places] == [1, 2]
    assert 0 < places[0].wait_seconds < places[1].wait_seconds
    with pytest.raises(BadInput, match="You have 2 jobs waiting"):
        engine.submit(jobs.flux(), "b")
    engine.submit(jobs.flux(), "c")
    with pytest.raises(BadInput, match="queue is full"):
        engine.submit(jobs.flux(), "d")
    assert engine.jobs("b") == [second, third]
    engine.cancel(second), engine.cancel(first)
    assert ending(second) == Cancelled()
    assert len(pictures(third)) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 151}, "steps is 151, over the limit of 150"),
        ({"count": 33, "prompts": ("a", "b")}, "is 66, over the limit of 64"),
        ({"prompts": ("x" * 4001,)}, "prompt length"),
        ({"size": (4096, 2048)}, "over the limit of 4,194,304 pixels"),
        ({"size": (100, 64)}, "multiple of 16. Try 96x64"),
    ],
)
def test_a_request_over_a_limit_is_refused_at_once(engines, options, words):
    with pytest.raises(BadInput, match=words):
        engines().submit(jobs.flux(**options))


def test_a_visitor_gets_only_what_is_offered(engines, models, hub):
    engine = engines(settings={"offer": ("flux", "plain")})
    for options in (
        {"model": str(models / "flux")},
        {"model": "someone/flux"},
        {"vae": "vae"},
        {"base": "flux-dev"},
        {"loras": (Lora("flux-lora-1.safetensors"),)},
        {"controls": (jobs.control(controlnet="xlabs"),)},
    ):
        with pytest.raises(BadInput, match="not offered here"):
            engine.submit(jobs.flux(**options), "visitor")
    assert len(pictures(engine.submit(jobs.flux(model=None), "visitor"))) == 1
    with pytest.raises(BadInput, match="Only the owner"):
        engine.unload("visitor")
    with pytest.raises(BadInput, match="Only the owner"):
        engine.set_hardware(Hardware(), "visitor")
