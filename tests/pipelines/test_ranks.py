"""Ranks that share a picture give stock diffusers', for the families with a Qwen text encoder."""

import random
from dataclasses import replace

import pytest

from shardstudio.planning import assumed
from shardstudio.runtime import virtual
from shardstudio.settings import Hardware
from tests import int8
from tests.engine.test_sequence import unequal
from tests.jobs import difference
from tests.pipelines import qwen_cases
from tests.pipelines.test_jobs import CASES, drawn, loaded
from tests.planning.counting import SILENT


def in_threads(models, request, host, **hardware):
    """Each rank streams other blocks."""
    choose = random.Random(0)

    def arranged(plan):
        blocks = [piece.name for piece in plan.pieces if piece.is_block]
        ranks = (
            replace(rank, streamed=rank.streamed | set(choose.sample(blocks, 2)))
            for rank in plan.groups[0]
        )
        return replace(plan, groups=(tuple(ranks),), transport="threads")

    runner, resolved = loaded(models, request, host, Hardware(**hardware), arranged)
    runner.start(SILENT)
    virtual.machine.reset_counters()
    return drawn(runner, resolved)


@pytest.mark.parametrize("name", [*map(qwen_cases.marked, qwen_cases.CASES)])
def test_unequal_shares_of_the_tokens(models, name):
    case = CASES[name]
    made = in_threads(models, case.request, unequal(1, 4, 2), strategy="sequence")
    assert difference(made, case.stock()) <= 1


@pytest.mark.parametrize("size", [(32, 16), (16, 640)], ids=["two-tokens", "bands"])
def test_fewer_tokens_than_ranks_and_bands_that_hardly_overlap(models, size):
    case = replace(CASES["qwen"], request=replace(CASES["qwen"].request, size=size))
    made = in_threads(models, case.request, unequal(1, 4, 2), strategy="sequence")
    assert difference(made, case.stock()) <= 1


def test_the_bands_of_the_vae_with_alpha(models):
    case = CASES["qwen21-turbo"]
    case = replace(case, request=replace(case.request, size=(32, 1024)))
    made = in_threads(models, case.request, unequal(1, 2), strategy="sequence")
    assert made.shape[2] == 4
    assert difference(made, case.stock()) <= 1


def test_a_text_with_fewer_tokens_than_ranks_counts_once(models):
    """The negative prompt has six."""
    case = replace(CASES["qwen"], request=replace(CASES["qwen"].request, steps=1))
    pipe = case.make_pipe()
    pipe.scheduler.register_to_config(shift_terminal=None)  # with one step it divides by zero
    made = in_threads(models, case.request, unequal(*[1] * 7), strategy="sequence")
    assert difference(made, case.stock(pipe)) <= 1


@pytest.mark.parametrize(
    "name", ["krea-raw", "qwen21-edit", "qwen-union", "z-image-union-2", "klein-guided", "krea"]
)
def test_guidances_two_passes_on_two_cards(models, name):
    case = CASES[name]
    made = in_threads(models, case.request, assumed([2**28] * 2, "vgpu"), strategy="guidance")
    assert difference(made, case.stock()) <= 1


def test_each_card_runs_one_of_the_two_passes(models):
    request, flops = replace(CASES["krea-raw"].request, negative_prompt="a dog"), {}
    for guidance in (1, 3.5):
        own = replace(request, guidance=guidance)
        in_threads(models, own, assumed([2**28] * 2, "vgpu"), strategy="guidance")
        flops[guidance] = virtual.machine.cards[1].flops
    assert flops[3.5] == pytest.approx(flops[1], rel=0.2)  # with a second prompt to encode


@pytest.mark.parametrize("name", ["krea", "qwen21-turbo", "qwen", "z-image"])
def test_int8_gives_the_picture_of_its_definition(models, name):
    case = CASES[name]
    case = replace(case, request=replace(case.request, steps=2, size=(32, 32)))
    pipe = case.make_pipe()
    plain = case.stock(pipe)
    int8.computing_in_int8(pipe.transformer, r"^(transformer_blocks|layers|\w+_refiner)\.\d", None)
    int8.computing_in_int8(pipe.text_encoder, r"layers\.\d", None)
    expected = case.stock(pipe)
    made = in_threads(models, case.request, unequal(1, 2), strategy="sequence", int8=True)
    # A value that rounds the other way spreads, but less than all of the rounding does.
    assert abs(made - expected).mean() < 0.7 * abs(plain - expected).mean()
