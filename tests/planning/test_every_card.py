"""A second card is put to use, and never makes a plan slower or its precision worse."""

import itertools
from dataclasses import replace

import pytest

from shardstudio.checkpoints import Selection, describe
from shardstudio.engine.intake import job_settings
from shardstudio.planning import Workload, named_host
from shardstudio.planning.report import Comparison
from shardstudio.requests.rendering import Rendering
from shardstudio.settings import Hardware
from tests.planning import traced
from tests.planning.test_planner import FLUX, cards_of

SCHNELL = describe(Selection("flux-schnell"))


def planner(cards, link=None, stack=SCHNELL, steps=4, pictures=1, **hardware):
    work = Workload(1024, 1024, steps, len(stack.controlnets), guided=False, pictures=pictures)
    return traced.planner(stack, work, named_host(cards, link), Hardware(**hardware))


def test_a_slower_second_card_takes_the_encoders_and_reads_the_next_prompt():
    plan = planner("4090,3090").plan()
    assert (cards_of(plan, "transformer"), cards_of(plan, "text_encoder_2")) == ({0}, {1})
    assert not plan.groups[0][0].streamed
    assert (plan.encodes_ahead, plan.most_in_flight) == (True, 2)
    assert plan.picture_seconds < 0.8 * planner("4090").plan().picture_seconds


def test_where_the_link_is_the_limit_the_second_card_takes_the_next_picture():
    options = {"stack": FLUX, "steps": 28, "pictures": 4, "int8": True}
    assert planner("2x4090", "pcie3x4", **options).plan().strategy == "replicas"
    assert planner("2x4090", "pcie4", **options).plan().strategy == "sequence"


@pytest.mark.parametrize("cards", ["2x4090", "3060,4090", "5090,t4", "3090,v100", "3090,4060,3060"])
def test_auto_is_never_slower_than_the_best_card_alone(cards):
    for link, int8, stack in itertools.product(
        ("pcie3x4", "pcie4"), (False, True), (SCHNELL, FLUX)
    ):
        own = planner(cards, link, stack, int8=int8)
        alone = (replace(own.hardware, gpus=(card.index,)) for card in own.host.cards)
        best = min(own.instead(hardware=each).plan().picture_seconds for each in alone)
        assert own.plan().picture_seconds <= best * 1.001


def test_threads_exchange_where_that_is_faster_and_stay_when_the_plan_is_refitted():
    slow_link = planner("2x3090", "pcie3", FLUX, int8=True)
    assert (plan := slow_link.plan()).in_threads and not plan.collective_groups
    assert plan.host.cache_bytes == 0  # the second rank leaves T5 in its file, and never reads it
    assert not slow_link.refit(replace(plan, transport="nccl")).in_threads
    for cards, link, hardware in (("2x3090", "nvlink", {}), ("2x3090", "pcie3", {"compile": True})):
        other = planner(cards, link, FLUX, int8=True, strategy="sequence", **hardware)
        assert not other.plan().in_threads


def test_a_card_without_bfloat16_changes_only_the_plans_that_use_it():
    mixed = planner("h100,t4", stack=FLUX)
    assert (plan := mixed.plan()).dtypes["transformer"] == "bfloat16"
    assert mixed.refit(plan).dtypes == plan.dtypes and len(plan.gpus) == 2
    assert mixed.named("sequence").dtypes["transformer"] == "float16"
    assert planner("3060,v100", stack=FLUX).plan().dtypes["transformer"] == "float16"
    asked = planner("3060,v100", stack=FLUX, dtype="bfloat16").plan()
    assert [bool(gpu.peak_bytes) for gpu in asked.gpus] == [True, False]


def test_a_job_on_such_cards_leaves_its_precision_to_the_plan_unless_it_has_one():
    host = named_host("h100,t4")
    for asked, expected in ((None, "auto"), ("bfloat16", "bfloat16")):
        rendering, notices = job_settings.completed(Rendering(asked), Hardware(), FLUX, host)
        assert job_settings.hardware_for(rendering, Hardware(), FLUX, host).dtype == expected
        assert not notices


def test_the_table_agrees_with_the_verdict_and_a_pin_does_not_slow_the_baseline():
    pinned = planner("4090,3090", pin={"text_encoder_2": 1})
    plan, alone = pinned.plan(), planner("4090").plan()
    comparison = Comparison(pinned, plan)
    assert comparison.outcomes[plan.strategy].picture_seconds == plan.picture_seconds
    assert comparison.gain(plan) == pytest.approx(alone.picture_seconds / plan.picture_seconds)
