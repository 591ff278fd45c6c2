"""From a request to what the model gets: models, recommended values, sizes and refusals."""

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.pipelines.pipeline import no_map
from shardstudio.requests.tasks import DrawRequest, Lora
from shardstudio.settings import Settings
from tests import jobs, tiny
from tests.pipelines.cases import edit


@pytest.fixture
def resolver(models):
    return Resolver(Settings(models_dir=models))


@pytest.mark.parametrize(
    ("task", "values", "model", "nets", "steps", "guidance"),
    [
        ("flux", {}, "flux-dev", ("union-pro-2",), 28, 3.5),
        ("flux", {"controls": [{"controlnet": "none"}]}, "flux-dev", (), 28, 3.5),
        ("flux", {"controls": [{"controlnet": "union-pro"}]}, "flux-dev", ("union-pro",), 24, 3.5),
        ("flux", {"model": "flux-schnell", "strength": 0.5}, "flux-schnell", (), 4, 0),
        ("flux", {"model": "klein-9b"}, "klein-9b", (), 4, 1),
        ("inpaint", {}, "sdxl-inpaint", (), 20, 8),
        ("inpaint", {"model": "flux-fill"}, "flux-fill", (), 50, 30),
        ("inpaint", {"model": "flux-dev"}, "flux-dev", (), 28, 3.5),
        ("edit", {}, "klein-4b", (), 4, 1),
        ("edit", {"model": "flux-kontext"}, "flux-kontext", (), 28, 2.5),
    ],
)
def test_defaults_of_catalog_models(resolver, task, values, model, nets, steps, guidance):
    found = plans.subject(resolver, task, values, typical=True)
    assert (found.selection.model, found.selection.controlnets) == (model, nets)
    assert (found.inputs.steps, found.inputs.guidance) == (steps, guidance)
    assert found.inputs.size == (1024, 1024)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("given", ["image", "mask"])
def test_a_plan_takes_a_picture_without_its_mask_or_the_reverse(resolver, given, invert):
    picture = Image.new("RGB", (1500, 1000), "black" if invert else "white")
    found = plans.subject(resolver, "inpaint", {given: picture, "invert": invert})
    width, height = found.inputs.size
    assert width / height == pytest.approx(1.5, rel=0.02)


def test_a_plan_for_outpainting_assumes_a_picture_of_the_models_size(resolver):
    found = plans.subject(resolver, "inpaint", {"outpaint": (256, 0, 0, 0), "whole": True})
    width, height = found.inputs.size
    assert width / height == pytest.approx(1280 / 1024, rel=0.02)


def test_the_demo_offers_its_own_editor_before_a_local_klein(models):
    first, *others = Resolver(Settings(demo=True, models_dir=models)).choices("edit", owner=True)
    assert first.name.startswith("demo")
    assert "klein" in [choice.name for choice in others]


def test_too_few_steps_can_be_planned_but_not_drawn(resolver):
    found = plans.subject(resolver, "inpaint", {"steps": 2, "strength": 0.4})
    assert found.work.steps == 1
    with pytest.raises(BadInput, match="leave no step to run"):
        found.pipeline.check_job(found.inputs)


@pytest.mark.parametrize(
    ("strength", "control", "count"),
    [(0.25, {}, 1), (0.25, {"end": 1}, 0), (0.5, {}, 0), (1, {"start": 0.3, "end": 0.7}, 1)],
)
def test_a_control_that_steers_no_step_says_so(resolver, strength, control, count):
    values = {"steps": 4, "strength": strength, "controls": [control]}
    notices = plans.subject(resolver, "flux", values).notices
    assert sum("control has no effect" in notice for notice in notices) == count


def test_a_control_that_is_off_needs_no_picture():
    assert DrawRequest(controls=[{"scale": 0}]).controls == ()


@pytest.mark.parametrize("task", ["flux", "edit"])
def test_a_distilled_klein_says_that_it_ignores_guidance(resolver, task):
    def notices(model, guidance):
        return plans.subject(resolver, task, {"model": model, "guidance": guidance}).notices

    assert "guidance has no effect" in notices("klein", 4)[0]
    assert notices("klein", 1) == notices("klein-base", 4) == ()


def test_the_part_of_a_lora_that_is_left_out_is_named(resolver, tmp_path):
    def notices(tensors):
        file = tmp_path / f"{len(tensors)}.safetensors"
        save_file(tensors, file)
        values = {"model": "flux", "loras": [Lora(str(file))]}
        return [n for n in plans.subject(resolver, "flux", values).notices if "LoRA" in n]

    whole = tiny.lora(tiny.flux())
    stray = {f"text_encoder_2.q.lora_{half}.weight": torch.ones(2, 2) for half in "AB"}
    assert notices(whole) == []
    (notice,) = notices(whole | stray)
    assert "2 tensors that no layer of this model takes, such as text_encoder_2.q." in notice


def test_kontext_still_draws_as_a_flux_model_with_flux_settings(resolver):
    values = {"model": "black-forest-labs/FLUX.1-Kontext-dev"}
    assert plans.subject(resolver, "flux", values).inputs.guidance == 3.5


def test_an_undistilled_klein_gets_guidance_and_two_passes(resolver):
    found = plans.subject(resolver, "edit", {"model": "klein-base"})
    assert (found.inputs.steps, found.inputs.guidance, found.work.passes) == (50, 4, 2)
    assert plans.subject(resolver, "edit", {"model": "klein", "guidance": 4}).work.passes == 1


@pytest.mark.parametrize("model", ["klein-4b", "flux-kontext"])
@pytest.mark.parametrize(
    "shape", [(4000, 3000), (1080, 1350), (2560, 1080), (30, 20), (5000, 20), (1, 900)]
)
def test_an_edit_follows_its_first_picture_at_about_a_megapixel(resolver, model, shape):
    found = plans.subject(resolver, "edit", {"model": model, "images": [Image.new("RGB", shape)]})
    (reference,) = found.work.references
    width, height = found.inputs.size
    assert reference == (width, height)
    assert width * height == pytest.approx(2**20, rel=0.04)
    assert width / height == pytest.approx(min(8, max(1 / 8, shape[0] / shape[1])), rel=0.04)
    if model == "klein-4b":  # what its pipeline would refuse, or resize
        assert max(reference) <= 8 * min(reference)
        assert reference[0] * reference[1] <= 2**20


def test_kontext_sees_several_pictures_side_by_side(resolver):
    images = [Image.new("RGB", (50, 50), colour) for colour in ("red", "blue")]
    found = plans.subject(resolver, "edit", {"model": "flux-kontext", "images": images})
    (joined,) = found.inputs.references
    ends = [joined.getpixel((x, 0)) for x in (0, joined.width - 1)]
    assert (ends, found.inputs.size) == ([(255, 0, 0), (0, 0, 255)], (1024, 1024))
    assert "side by side" in found.notices[0]


def test_flux_says_which_inpainting_options_it_leaves_out(resolver):
    request = jobs.inpaint(model="fill", negative_prompt="dog", sampler="ddim")
    found = resolver.resolve(request, True, no_map)
    assert len(found.notices) == 2
    assert (found.request.negative_prompt, found.request.sampler) == ("", "default")


@pytest.mark.parametrize(
    ("made", "words"),
    [
        (edit("kontext"), "The picture is missing"),
        (
            edit("flux", tiny.picture()),
            "flux is a Flux model, not a FLUX.2 klein model, a Flux K",
        ),
        (jobs.flux(model="fill"), "fill is a Flux Fill model, not a Flux model"),
        (jobs.flux(model="klein"), "klein takes no ControlNet"),
        (jobs.flux(model="klein", controls=(), init_image=tiny.picture()), "takes no init image"),
        (
            jobs.inpaint(model="klein"),
            "klein is a FLUX.2 klein model, not an SDXL inpainting model",
        ),
        (edit("klein", vae="vae"), "not one for FLUX.2 klein"),
        (jobs.flux(loras=(Lora("~nobodyx/m"),)), "LoRA m was not found"),
        (jobs.flux(model="~nobodyx/m"), "'m' was not found"),
    ],
)
def test_what_a_model_cannot_do_is_refused(resolver, made, words):
    with pytest.raises(BadInput, match=words):
        resolver.resolve(made, True, no_map)
