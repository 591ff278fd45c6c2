"""Any placement gives the picture that one device gives.

Routing is strict here, as in the app: otherwise the bridge would hide a fault in the wiring.
"""

import functools
import random

import diffusers
import numpy as np
import pytest
import torch

from shardstudio import routing
from shardstudio.routing import unroute
from shardstudio.runtime import virtual
from tests import tiny
from tests.routing import families
from tests.routing.helpers import (
    MIXED,
    assert_same,
    gpu,
    networks,
    pieces,
    run,
    scatter,
    spread,
)

pytestmark = pytest.mark.filterwarnings("ignore::shardstudio.routing.RoutingWarning")
route = functools.partial(routing.route, strict=True)


def sdxl_controlled(count=1):
    nets = [tiny.sdxl_controlnet(seed) for seed in range(count)]
    return tiny.quiet(
        diffusers.StableDiffusionXLControlNetPipeline(
            **tiny.sdxl_parts(4), controlnet=nets if count > 1 else nets[0]
        )
    )


PIPELINES = {
    "plain": lambda: tiny.flux("plain"),
    "xlabs": lambda: tiny.flux("xlabs"),
    "union": lambda: tiny.flux("union"),
    "singles": lambda: tiny.flux("singles"),
    "several": lambda: tiny.flux("union", "singles"),
    "fill": tiny.fill,
    "kontext": tiny.kontext,
    "klein": tiny.klein,
    "inpaint-9": lambda: tiny.inpaint(9),
    "inpaint-4": lambda: tiny.inpaint(4),
    "sdxl-controlnets": lambda: sdxl_controlled(2),
}


def test_the_controlnet_changes_the_picture():
    pipe = tiny.flux()
    assert np.abs(run(pipe) - run(pipe, controlnet_conditioning_scale=0.0)).max() > 0.02


def test_stock_diffusers_fails_with_a_cut_transformer_beside_a_controlnet(machine):
    from accelerate import dispatch_model

    pipe = tiny.flux()
    expected = run(pipe)
    pipe.to(gpu(0))
    device_map = {name: "vgpu:0" for name, _ in pipe.transformer.named_children()}
    del device_map["transformer_blocks"]
    device_map |= {f"transformer_blocks.{i}": f"vgpu:{i // 2}" for i in range(4)}
    dispatch_model(pipe.transformer, device_map, main_device="vgpu:0")
    with pytest.raises(RuntimeError, match=MIXED):
        run(pipe)
    assert_same(run(route(pipe)), expected)


def test_a_pipeline_that_copies_to_its_vae_itself_avoids_a_corrupt_link(machine):
    pipe = families.flux()
    expected = run(pipe)
    pipe.to(gpu(0)).vae.to(gpu(1))
    machine.corrupt_links.add((0, 1))
    assert_same(run(route(pipe, via_host=True)), expected)
    assert pipe.vae.device == gpu(1)
    assert type(unroute(pipe).vae) is diffusers.AutoencoderKL


def test_stock_diffusers_fails_with_the_inpainting_vae_on_another_gpu(machine):
    pipe = tiny.inpaint()
    expected = run(pipe)
    pipe.to(gpu(0)).vae.to(gpu(7))
    with pytest.raises(RuntimeError, match=MIXED):
        run(pipe)
    assert_same(run(route(pipe)), expected)


@pytest.mark.parametrize("name", PIPELINES)
def test_random_placements(machine, name):
    """25 placements for each pipeline, cut at any depth, down to single layers."""
    pipe, draw = PIPELINES[name](), random.Random(name)
    steps = {"num_inference_steps": 2 if name.startswith("inpaint") else 1}
    expected = run(pipe, **steps)
    for _ in range(25):
        scatter(pipe, draw)
        assert_same(run(route(pipe), **steps), expected)


@pytest.mark.parametrize(
    ("name", "model", "depth"),
    [("singles", "transformer", 1), ("xlabs", "transformer", 1), ("inpaint-9", "unet", 3)],
)
def test_every_single_cut(machine, name, model, depth):
    pipe = PIPELINES[name]()
    expected = run(pipe, output_type="latent")
    denoiser = getattr(pipe, model).to(gpu(1))
    for piece in pieces(denoiser, depth)[:-1]:
        piece.to(gpu(0))
        assert_same(run(route(pipe), output_type="latent").cpu(), expected)


@pytest.mark.parametrize(
    "name",
    [
        "FluxPipeline",
        "FluxImg2ImgPipeline",
        "FluxInpaintPipeline",
        "FluxControlNetImg2ImgPipeline",
        "FluxControlNetInpaintPipeline",
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLControlNetPipeline",
        "StableDiffusionXLControlNetImg2ImgPipeline",
        "StableDiffusionXLControlNetInpaintPipeline",
    ],
)
def test_other_pipelines_need_no_code_of_their_own(machine, name):
    is_flux = name.startswith("Flux")
    parts = tiny.flux_parts() if is_flux else tiny.sdxl_parts(4)
    if "ControlNet" in name:
        parts["controlnet"] = tiny.controlnet() if is_flux else tiny.sdxl_controlnet()
    pipe = tiny.quiet(getattr(diffusers, name)(**parts))
    expected = run(pipe)
    assert_same(run(route(spread(pipe))), expected)


def test_guess_mode_on_a_split_sdxl_controlnet(machine):
    pipe = sdxl_controlled()
    expected = run(pipe, guess_mode=True)
    spread(pipe).controlnet.controlnet_down_blocks[0].to(gpu(7))
    assert_same(run(route(pipe), guess_mode=True), expected)


@pytest.mark.parametrize("name", ["union", "inpaint-4"])
def test_batches_callbacks_and_tiling(machine, name):
    def halve(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] / 2}

    def batch():
        generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
        options = {"prompt": ["a cat", "a dog"], "generator": generators, "width": 48}
        return run(pipe, **options, callback_on_step_end=halve)

    pipe = PIPELINES[name]()
    pipe.vae.enable_tiling()
    expected = batch()
    route(spread(pipe))
    assert_same(batch(), expected)


@pytest.mark.parametrize(
    "scheduler",
    ["DDIMScheduler", "EulerAncestralDiscreteScheduler", "DPMSolverMultistepScheduler"],
)
def test_any_scheduler(machine, scheduler):
    pipe = tiny.inpaint(4)
    pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config)
    expected = run(pipe, num_inference_steps=4)
    assert_same(run(route(spread(pipe)), num_inference_steps=4), expected)


def test_a_gpu_generator_works_with_the_vae_and_denoiser_on_the_cpu(machine):
    pipe = tiny.inpaint()
    expected = run(pipe)
    pipe.text_encoder.to(gpu(0))
    generator = virtual.Generator()
    generator.manual_seed(0)
    assert_same(run(route(pipe), generator=generator), expected)


def test_a_half_precision_vae_is_upcast_where_it_lies(machine):
    pipe = tiny.inpaint().to(dtype=torch.float16)
    expected = run(pipe)
    assert_same(run(route(spread(pipe))), expected)
    assert pipe.vae.dtype == torch.float16
    assert len({weight.device for weight in pipe.vae.parameters()}) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("name", PIPELINES)
def test_a_real_gpu_mixed_with_the_cpu(name):
    pipe = PIPELINES[name]()
    expected = run(pipe)
    for model in networks(pipe):
        for piece in pieces(model, 2)[::2]:
            piece.to("cuda:0")
    with torch.backends.cudnn.flags(allow_tf32=False):
        np.testing.assert_allclose(run(route(pipe)), expected, atol=1 / 255)
