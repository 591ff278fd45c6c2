import threading
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstudio.engine import OWNER
from shardstudio.engine.fleet import fleet
from shardstudio.engine.queue.fair_queue import PATIENCE, FairQueue
from shardstudio.errors import BadInput
from shardstudio.events import Cancelled, Queued
from shardstudio.planning import assumed
from shardstudio.requests.tasks import Lora
from shardstudio.settings import Hardware, Limits
from tests import jobs
from tests.jobs import ending, pictures


@dataclass(eq=False)
class Waiting:
    visitor: str
    models: str
    pending: range
    rank: int


def queue_of(*waiting, **options):
    queue = FairQueue(**options)
    for visitor, models, count in waiting:
        queue.add(Waiting(visitor, models, range(count), queue.next_rank()))
    return queue


def served(queue, loaded=("flux",)):
    while job := queue.peek(loaded):
        queue.served(job)
        job.pending = job.pending[1:]
        loaded = [job.models]
        yield job


def order(*waiting, **options):
    return "".join(job.visitor for job in served(queue_of(*waiting, **options)))


def test_visitors_take_turns_however_much_they_queue():
    assert (
        order(("a", "flux", 3), ("a", "flux", 2), ("b", "flux", 2), ("c", "flux", 1)) == "abcabaaa"
    )


def test_the_loaded_model_goes_first_but_starves_nobody():
    assert order(("a", "sdxl", 1), ("b", "flux", 2), ("c", "sdxl", 1)) == "bbac"
    assert order(("a", "sdxl", 1), ("b", "flux", 50)).index("a") == PATIENCE


def test_new_visitors_together_get_every_other_turn():
    waiting = ("a", "flux", 3), *((name, "flux", 2) for name in "XYZ")
    assert order(*waiting, is_new=str.isupper) == "aXaYaZXYZ"


def test_a_job_at_the_front_goes_before_its_visitors_others_and_nobody_elses():
    queue = queue_of(("b", "flux", 1), ("a", "flux", 1), ("a", "sdxl", 1))
    other, first, second = queue.jobs
    queue.to_front(second)
    assert list(served(queue)) == [other, second, first]


def test_a_picture_that_is_tried_again_keeps_its_turn():
    queue = queue_of(("a", "flux", 2), ("b", "flux", 1), ("c", "flux", 1))
    queue.give_turn_back(next(served(queue)))
    assert "".join(job.visitor for job in served(queue)) == "abc"


@given(st.lists(st.tuples(st.sampled_from("abc"), st.just("flux"), st.integers(1, 5)), min_size=1))
def test_what_is_said_to_be_ahead_of_a_job_is_what_starts_before_it(waiting):
    queue = queue_of(*waiting)
    said = {job: dict(queue.ahead(job)) for job in queue.jobs}
    started = list(served(queue))
    assert said == {job: Counter(started[: started.index(job)]) for job in said}


def test_a_pause_starts_nothing_and_frees_the_gpus_until_it_ends(engines):
    engine = engines(1)
    pictures(engine.submit(jobs.flux()))
    with pytest.raises(BadInput, match="Only the owner"):
        engine.pause(True, "visitor")
    engine.pause(True)
    first, second = engine.submit(jobs.flux(), "a"), engine.submit(jobs.flux(count=2), "a")
    engine.unload()
    engine.to_front(second)
    listed = engine.summaries("a", 5)
    assert [(job.row.id, job.state) for job in listed] == [
        (j.id, "waiting") for j in (second, first)
    ]
    assert (engine.counts(), engine.fleet.deployments) == ({"a": (2, 3)}, [])
    engine.pause(False)
    assert len(pictures(first)) == 1
    assert (second.ended, [job.state for job in engine.summaries("a", 5)]) == (True, ["done"] * 2)


def test_new_visitors_fill_half_of_the_queue_at_most(engines):
    engine = engines(1, settings={"limits": Limits(max_queue=4)})
    pictures(engine.submit(jobs.flux(), "known"))
    engine.pause(True)
    for name in "ab":
        engine.submit(jobs.flux(), name)
    with pytest.raises(BadInput, match="New visitors have 2 jobs waiting"):
        engine.submit(jobs.flux(), "c")
    with pytest.raises(BadInput, match="Steps is 151"):  # a refusal gives its place back
        engine.submit(jobs.flux(steps=151), "known")
    for name in ("known", OWNER):
        engine.submit(jobs.flux(), name)
    with pytest.raises(BadInput, match="queue is full"):
        engine.submit(jobs.flux(), "known")


@pytest.mark.parametrize(
    ("given", "visitor", "most"),
    [((), "a", 64), ((), OWNER, 2000), (("max_count",), OWNER, 64)],
)
def test_the_owner_may_ask_for_more_pictures(engines, given, visitor, most):
    engine = engines(settings={"given": frozenset(given)})
    engine.pause(True)
    assert len(engine.submit(jobs.flux(count=most), visitor).pending) == most
    with pytest.raises(BadInput, match=f"has {most + 1} pictures, over the limit of {most:,}"):
        engine.submit(jobs.flux(count=most + 1), visitor)


def test_a_download_does_not_hold_up_a_loaded_model(engines, hub, models, monkeypatch):
    hub.add("someone/inpaint", models / "inpaint")
    engine, may_go_on = engines(), threading.Event()
    pictures(engine.submit(jobs.flux()))
    download = engine.fleet.download

    def held_up(parts, *rest):
        assert not parts or may_go_on.wait(120)
        download(parts, *rest)

    monkeypatch.setattr(engine.fleet, "download", held_up)
    slow = engine.submit(jobs.inpaint(model="someone/inpaint"))
    jobs.wait_until(lambda: "download" in getattr(engine.progress(slow), "stage", ""))
    assert len(pictures(engine.submit(jobs.flux(count=PATIENCE + 1, steps=1)))) == PATIENCE + 1
    assert not slow.ended
    may_go_on.set()
    assert len(pictures(slow)) == 1


def test_two_sizes_on_a_tight_card_share_one_load(engines, monkeypatch):
    # As with real models, any other placement is worth a load.
    monkeypatch.setattr(fleet, "serves_as_well", lambda old, new, *_: old.groups == new.groups)
    engine, workers = engines(host=assumed([12 * 2**20], "vgpu"), settings={"demo": True}), set()
    engine.pause(True)
    waiting = [
        engine.submit(jobs.inpaint(model="demo-inpaint", size=(side, side), steps=2), visitor)
        for visitor, side in [("a", 64), ("b", 192)] * 2
    ]
    engine.pause(False)
    for job in waiting:
        pictures(job)
        workers.add(job.placed.deployment)
    alone = engine.fleet.planner(job.placed.deployment.stack, waiting[0].needs.work, job.hardware)
    assert len(workers) == 1
    assert alone.plan().groups != job.placed.plan.groups


def test_a_waiting_job_knows_its_place_and_can_be_cancelled(engines):
    engine = engines(1, settings={"limits": Limits(max_queue=4, max_visitor_queue=2)})
    pictures(engine.submit(jobs.flux()))
    for visitor in "abcd":  # so that they are not new
        engine.store.history.folder(visitor).mkdir(parents=True)
    first = engine.submit(jobs.flux(steps=150), "a")
    jobs.wait_until(lambda: first.running)
    second, third = engine.submit(jobs.flux(), "b"), engine.submit(jobs.flux(), "b")
    # The next job in line says "Preparing" while it is planned.
    jobs.wait_until(lambda: second.placed and isinstance(engine.progress(second), Queued))
    places = [engine.progress(job) for job in (second, third)]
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
        ({"steps": 151}, "Steps is 151, over the limit of 150"),
        ({"count": 33, "prompts": ("a", "b")}, "has 66 pictures, over the limit of 64"),
        ({"prompts": ("x" * 4001,)}, "A prompt has 4001 characters, over the limit of 4,000"),
        ({"size": (4096, 2048)}, "8,388,608 pixels, over the limit of 4,194,304"),
        ({"size": (100, 64)}, "multiple of 16. Try 96x64"),
    ],
)
def test_a_request_over_a_limit_is_refused_at_once(engines, options, words):
    with pytest.raises(BadInput, match=words):
        engines().submit(jobs.flux(**options), "visitor")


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
