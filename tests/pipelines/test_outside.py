"""A task that the package knows nothing of gets its flags, a plan, a picture and a record."""

import json
from pathlib import Path

import diffusers
import pytest

from shardstudio import pipelines
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from tests import jobs, tiny
from tests.pipelines.outside.restyle import Restyle
from tests.routing.helpers import run


@pytest.fixture
def restyle(monkeypatch, cli, models):
    monkeypatch.setattr(pipelines, "PIPELINES", list(pipelines.PIPELINES))
    pipelines.register(Restyle())
    shared = "--virtual-gpus", 2, "--strategy", "stages", "--model", models / "sdxl"
    return lambda command, *flags: cli(command, "restyle", *shared, *flags)


def test_it_plans(restyle):
    code, output, _ = restyle("plan", "--json")
    plan = json.loads(output)
    assert (code, plan["fits"], plan["groups"]) == (0, True, [[0, 1]])
    assert restyle("plan", "--amount", 2)[::2] == (
        2,
        "error: The value of amount is 2.0. Use a number from 0.5 to 1.\n",
    )


def test_it_draws_stock_diffusers_picture_and_records_its_option(restyle, models, tmp_path):
    flags = "--prompt", "a cat", "--steps", 4, "--guidance", 3.5, "--seed", 0, "--amount", 0.75
    code, output, _ = restyle(
        "generate", *flags, "--image", models / "picture.png", "--out", tmp_path
    )
    assert code == 0
    pipe = tiny.quiet(diffusers.StableDiffusionXLImg2ImgPipeline(**tiny.sdxl_parts(4)))
    expected = run(pipe, num_inference_steps=4, strength=0.75, output_type="pil")[0]
    path = Path(output.strip())
    assert jobs.difference(jobs.pixels(path), jobs.pixels(expected)) <= 1
    assert request_records.request_of(read_record(path)).amount == 0.75


def test_a_second_pipeline_for_the_same_models_is_refused(restyle):
    with pytest.raises(ValueError, match="already has a pipeline for sdxl"):
        pipelines.register(Restyle())
