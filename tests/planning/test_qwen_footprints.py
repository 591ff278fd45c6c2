"""Forecasts against the full-size families with a Qwen text encoder, run on shapes alone."""

from dataclasses import replace
from functools import partial

import pytest

from shardstudio.checkpoints import Selection, describe, resolve
from shardstudio.checkpoints.synthetic import full_size
from shardstudio.planning import assumed
from shardstudio.protocol import Load
from shardstudio.requests.tasks import DrawRequest
from shardstudio.runtime import virtual
from shardstudio.settings import Hardware
from shardstudio.units import GIB, MIB
from shardstudio.worker.runner import Runner
from tests import jobs, tiny_qwen
from tests.planning import counting, traced
from tests.planning.counting import Counted
from tests.planning.test_footprint import assert_forecast_holds, assert_pieces_are_whole

SQUARE = 1024, 1024


def real_size(models, name, *controlnets):
    """With the small models' tokenizer, under which the templates have their real lengths."""
    stack = full_size(Selection(name, controlnets))
    tokenizer = resolve(Selection(str(models / "krea"))).helpers["tokenizer"]
    encoder = stack.networks["text_encoder"]
    return replace(
        stack,
        helpers={**stack.helpers, stack.family.tokenizers[0]: tokenizer},
        networks={
            **stack.networks,
            "text_encoder": replace(encoder, config={**encoder.config, **tiny_qwen.TOKEN_IDS}),
        },
    )


def from_text(size, **options):
    return DrawRequest(size=size, **options)


def unguided(job, **given):
    """Without weights a prediction is zero, and Qwen-Image's guidance divides by its norm."""
    return lambda size, **options: job(size, **given, **options | {"guidance": 1})


def wordy(size, **options):
    """Every byte is a token, which is the most that a forecast allows for."""
    return DrawRequest(size=size, negative_prompt="1" * 480, **options)


@pytest.mark.parametrize(
    "selection",
    [
        Selection("krea-2-turbo"),
        Selection("qwen-image-2.1"),
        Selection("qwen-image", ("qwen-union",)),
    ],
    ids=lambda selection: selection.model,
)
def test_pieces_hold_every_parameter_exactly_once(selection):
    assert_pieces_are_whole(describe(selection))


@pytest.mark.parametrize(
    ("names", "cards", "sizes", "job", "options"),
    [
        (["krea-2-turbo"], "4x12GiB", [(2048, 2048), SQUARE], from_text, {}),
        (["krea-2-turbo"], "3x16GiB", [SQUARE, (512, 512), (256, 256)], wordy, {}),
        (["krea-2-turbo"], "24GiB", [SQUARE], from_text, {"int8": True}),
        (["qwen-image-2.1"], "4x16GiB", [SQUARE], partial(counting.editing, pictures=3), {}),
        (["qwen-image-2.1"], "2x24GiB", [(2048, 2048), SQUARE], from_text, {}),
        (
            ["qwen-image", "qwen-union"],
            "4x24GiB",
            [(1536, 1536)],
            unguided(counting.controlled),
            {},
        ),
        (["qwen-image"], "2x16GiB", [SQUARE], unguided(counting.inpainting), {}),
        (["qwen-image-edit-2511"], "4x24GiB", [SQUARE], unguided(counting.editing, pictures=3), {}),
        (["z-image-turbo", "z-image-union"], "4x12GiB", [SQUARE], counting.controlled, {}),
        (["z-image-turbo"], "4x8GiB", [(1536, 1536), (512, 512)], counting.from_a_picture, {}),
    ],
)
def test_the_forecast_peak_is_near_the_counted_one(models, names, cards, sizes, job, options):
    counted = Counted(real_size(models, *names), cards, sizes[0], job=job, **options)
    for size in sizes:
        assert_forecast_holds(counted, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "job"),
    [
        (["krea-2-turbo"], from_text),
        (["qwen-image-2.1"], counting.editing),
        (["qwen-image"], unguided(from_text)),
        (["z-image-turbo", "z-image-union"], counting.controlled),
    ],
)
def test_the_forecast_of_ranks_that_split_the_tokens(models, names, job):
    stack, request = real_size(models, *names), job(SQUARE, steps=2, guidance=3.5)
    host = replace(assumed([48 * GIB] * 2, "vgpu"), simulated=True)
    hardware = Hardware(strategy="sequence", dtype="bfloat16")
    planner = traced.planner(stack, counting.workload(stack, request), host, hardware)
    plan = replace(planner.plan(), transport="threads")
    runner = Runner(Load(stack, host, hardware, plan))
    runner.start(counting.SILENT)
    virtual.machine.reset_counters()
    runner.run(jobs.draw(request, stack), counting.SILENT)
    for gpu, card in zip(plan.gpus, virtual.machine.cards, strict=True):
        assert 0 <= gpu.peak_bytes - card.peak_bytes <= max(0.15 * gpu.working_bytes, 128 * MIB)
