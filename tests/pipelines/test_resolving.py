"""From a request to what the model gets: models, recommended values, sizes and refusals."""

import pytest
from PIL import Image

from app.engine import plans
from app.engine.resolve import Resolver
from app.errors import BadInput
from app.pipelines.pipeline import no_map
from app.requests import Lora
from app.settings import Settings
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


def test_kontext_still_draws_as_a_flux_model_with_flux_settings(resolver):
    values = {"model": "black-forest-labs/FLUX.1-Kontext-dev"}
    assert plans.subject(resolver, "flux", values).inputs.guidance == 3.5


def test_an_undistilled_klein_gets_guidance_and_two_passes(resolver):
    found = plans.subject(resolver, "edit", {"model": "klein-base"})
    assert (found.inputs.steps, found.inputs.guidance, found.work.passes) == (50, 4, 2)
    assert plans.subject(resolver, "edit", {"model": "klein", "guidance": 4}).work.passes == 1


@pytest.mark.parametrize("model", ["klein-4b", "flux-kontext"])
@pytest.mark.parametrize("shape", [(4000, 3000), (30, 20), (5000, 20), (1, 900)])
def test_an_edit_follows_its_first_picture_at_about_a_megapixel(resolver, model, shape):
    found = plans.subject(resolver, "edit", {"model": model, "images": [Image.new("RGB", shape)]})
    (reference,) = found.work.references
    for width, height in (found.inputs.size, reference):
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
        (edit("kontext"), "image is missing"),
        (
            edit("flux", tiny.picture()),
            "flux is a Flux model, not a FLUX.2 klein model or a Flux K",
        ),
        (jobs.flux(model="fill"), "fill is a Flux Fill model, not a Flux model"),
        (jobs.flux(model="klein"), "klein takes no ControlNet"),
        (jobs.flux(model="klein", controls=(), init_image=tiny.picture()), "takes no init image"),
        (jobs.inpaint(model="klein"), "klein is a FLUX.2 klein model, not an SDXL model"),
        (jobs.inpaint(steps=2, strength=0.4), "leave no step to run"),
        (edit("klein", vae="vae"), "not one for FLUX.2 klein"),
        (jobs.flux(loras=(Lora("~nobodyx/m"),)), "LoRA m was not found"),
        (jobs.flux(model="~nobodyx/m"), "'m' was not found"),
    ],
)
def test_what_a_model_cannot_do_is_refused(resolver, made, words):
    with pytest.raises(BadInput, match=words):
        resolver.resolve(made, True, no_map)
