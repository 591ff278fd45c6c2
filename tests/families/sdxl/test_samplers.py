import json
import shutil
from dataclasses import replace
from typing import get_args

import diffusers
import pytest
import torch

from shardstudio.checkpoints import Selection, resolve
from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.families.sdxl.family import Sdxl
from shardstudio.planning import Workload, assumed
from shardstudio.protocol import Load
from shardstudio.requests.samplers import SAMPLERS, SamplerName
from shardstudio.runtime import schedulers
from shardstudio.settings import Hardware, Settings
from shardstudio.worker.runner import Runner
from tests import jobs, tiny
from tests.planning import traced
from tests.planning.counting import SILENT

SDE = {"algorithm_type": "sde-dpmsolver++"}
NEW = {
    "euler-trailing": (diffusers.EulerDiscreteScheduler, {"timestep_spacing": "trailing"}),
    "dpm++-sde": (schedulers.SinglestepScheduler, SDE),
    "dpm++-sde-karras": (schedulers.SinglestepScheduler, SDE | {"use_karras_sigmas": True}),
    "dpm++-2m-sde": (diffusers.DPMSolverMultistepScheduler, SDE),
    "dpm++-2m-sde-karras": (
        diffusers.DPMSolverMultistepScheduler,
        SDE | {"use_karras_sigmas": True},
    ),
}


def started(folder, backend="vgpu"):
    stack, host = resolve(Selection(str(folder))), assumed([2**28] * 2, backend)
    hardware = Hardware(strategy="stages")
    plan = traced.planner(stack, Workload(32, 32, controls=0), host, hardware).plan()
    runner = Runner(Load(stack, host, hardware, plan))
    runner.start(SILENT)

    def draw(sampler):
        request = jobs.inpaint(sampler=sampler, steps=6, strength=0.7)
        image = runner.run(jobs.draw(request, stack, previews=True), SILENT).image
        return jobs.pixels(image)

    return draw


def stock(cls, options):
    pipe = tiny.inpaint()
    pipe.scheduler = cls.from_config(pipe.scheduler.config, **options)
    return jobs.pixels(jobs.run(pipe, output_type="pil", num_inference_steps=6, strength=0.7)[0])


def test_the_table_has_every_sampler():
    assert {"default", *SAMPLERS} == set(get_args(SamplerName))


def test_the_sde_and_trailing_samplers_draw_as_a_stock_pipeline_does(models):
    draw = started(models / "inpaint")
    made = {name: draw(name) for name in NEW}
    for name, picture in made.items():
        assert jobs.difference(picture, stock(*NEW[name])) <= 1, name
    assert len({picture.tobytes() for picture in made.values()}) == len(NEW)


@pytest.mark.parametrize(
    ("own", "drawn_as"),
    [
        ("DEISMultistepScheduler", None),
        ("LMSDiscreteScheduler", None),
        ("HeunDiscreteScheduler", None),
        ("DPMSolverSDEScheduler", NEW["dpm++-sde"]),
    ],
)
def test_a_models_own_scheduler_draws_and_can_be_replaced(models, tmp_path, own, drawn_as):
    folder = shutil.copytree(models / "inpaint", tmp_path / "model")
    config = json.loads((folder / "scheduler/scheduler_config.json").read_text())
    if not drawn_as:
        getattr(diffusers, own).from_config(config).save_pretrained(folder / "scheduler")
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace("EulerDiscreteScheduler", own))
    draw = started(folder)
    assert jobs.difference(draw("default"), stock(*drawn_as or (getattr(diffusers, own), {}))) <= 1
    draw = started(folder, "cpu")  # it is quicker, and other tests take each sampler across cards
    assert all(draw(name).std() > 1 for name in SAMPLERS)


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_keeps_v_prediction_and_its_noise_schedule(name):
    config = dict(tiny.sdxl_parts()["scheduler"].config)
    config |= {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    own = schedulers.own("EulerDiscreteScheduler", config | {"_use_default_values": []})
    other = schedulers.replacement(name, own)
    assert other.config.prediction_type == "v_prediction"
    torch.testing.assert_close(other.alphas_cumprod, own.alphas_cumprod)


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name.startswith("dpm++")])
def test_a_dpm_sampler_gives_a_gaussian_its_spread(name):
    """Its denoiser is exact. diffusers' own single-step class reaches 0.68 of the 0.8."""
    scheduler = schedulers.replacement(name, schedulers.own(*Sdxl().scheduler({})))
    scheduler.set_timesteps(30)
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(1, 4, 64, 64, generator=generator)
    for timestep in scheduler.timesteps:
        kept = scheduler.alphas_cumprod[timestep]
        noise = (1 - kept).sqrt() * sample / (kept * 0.8**2 + 1 - kept)
        sample = scheduler.step(noise, timestep, sample, generator=generator).prev_sample
    assert sample.std() == pytest.approx(0.8, abs=0.055)


@pytest.mark.links
def test_a_lightning_model_is_told_its_sampler(models, tmp_path):
    (tmp_path / "Juggernaut_Lightning").symlink_to(models / "inpaint")
    resolver = Resolver(Settings(models_dir=tmp_path), virtual=True)
    subject = plans.subject(resolver, "inpaint", {"model": "Juggernaut_Lightning"})
    assert "euler-trailing" in subject.notices[0]
    request = replace(subject.request, sampler="euler-trailing")
    assert not list(subject.pipeline.notices(request, subject.stack))
