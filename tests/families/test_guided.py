"""What the families with a Qwen text encoder do with settings, prompts and old cards."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from shardstudio import pipelines
from shardstudio.checkpoints import Selection, describe
from shardstudio.errors import BadInput, DoesNotFit, StopRequested
from shardstudio.events import Notice
from shardstudio.planning import Workload, assumed, named_host
from shardstudio.protocol import Draw
from shardstudio.requests.tasks import DrawRequest, Lora
from shardstudio.runtime import virtual
from shardstudio.runtime.drawing import Palette
from shardstudio.settings import Hardware
from tests import jobs, tiny
from tests.jobs import difference
from tests.pipelines import qwen_cases
from tests.pipelines.cases import edit
from tests.pipelines.qwen_cases import CASES
from tests.pipelines.test_jobs import drawn, loaded
from tests.planning import counting, traced


def started(models, request, **hardware):
    runner, resolved = loaded(models, request, assumed([2**28], "vgpu"), Hardware(**hardware))
    runner.start(counting.SILENT)
    return runner, resolved


def taken(model, **options):
    """The completed request, and what the user is told."""
    stack, request = describe(Selection(str(model))), DrawRequest(model=str(model), **options)
    pipeline = pipelines.pipeline_for(request.kind, stack)
    return pipeline.complete(request, stack), " ".join(pipeline.notices(request, stack))


@pytest.mark.parametrize(
    ("folder", "steps", "guidance"),
    [
        ("krea", 8, 1),
        ("krea-raw", 52, 4.5),
        ("qwen21", 40, 1),
        ("qwen", 50, 4),
        ("z-image", 8, 1),
        ("z-image-slow", 50, 5),
    ],
)
def test_a_folder_gets_the_settings_of_its_like_in_the_catalog(models, folder, steps, guidance):
    request, _ = taken(models / folder)
    assert (request.steps, request.guidance) == (steps, guidance)


def test_a_schedule_of_its_own_overrides_the_steps_and_says_so():
    request, told = taken("qwen-image-2.1-turbo", steps=20)
    assert request.steps == 8 and "runs 8 steps" in told
    assert taken("qwen-image-2.1", steps=20)[0].steps == 20


def test_a_negative_prompt_without_guidance_is_pointed_out():
    assert "no effect" in taken("krea-2-turbo", negative_prompt="dog")[1]
    assert not taken("krea-2-raw", negative_prompt="dog")[1]


def test_a_lightning_lora_brings_its_steps_and_its_schedule(models, tmp_path):
    file = tmp_path / "Qwen-Image-Lightning-4steps-V2.0.safetensors"
    shutil.copy(models / "qwen-lora-1.safetensors", file)
    request = qwen_cases.draw("qwen", steps=None, guidance=None, loras=(Lora(str(file)),))
    runner, resolved = started(models, request)
    case = replace(CASES["qwen"], request=resolved.request, arguments={"true_cfg_scale": 1})
    pipe = case.make_pipe()
    pipe.load_lora_weights(file)
    usual, shift = case.stock(pipe), math.log(3)
    pipe.scheduler.register_to_config(base_shift=shift, max_shift=shift, shift_terminal=None)
    assert (resolved.request.steps, resolved.request.guidance) == (4, 1)
    assert difference(drawn(runner, resolved), case.stock(pipe)) <= 1
    assert difference(case.stock(pipe), usual) > 2


def test_the_same_words_with_another_picture_are_encoded_anew(models):
    case = CASES["qwen21-edit"]
    runner, resolved = started(models, case.request)
    drawn(runner, resolved)
    other = tiny.picture(*qwen_cases.WIDE.size, seed=8)
    inputs = replace(resolved.inputs, references=(qwen_cases.CUT_OUT, other))
    made = drawn(runner, replace(resolved, inputs=inputs))
    assert difference(made, case.stock(image=[qwen_cases.CUT_OUT, other])) <= 1


def test_a_reference_of_any_shape_is_seen_at_the_size_that_is_drawn_from(models):
    for size in ((333, 100), (50, 900), (7, 7)):
        request = edit("qwen21", tiny.picture(*size), size=(160, 160), guidance=1)
        runner, resolved = started(models, request)
        case = replace(CASES["qwen21-edit"], request=request)
        shown = {"image": [*resolved.inputs.references], "output_resolution": 160}
        expected = case.stock(true_cfg_scale=1, negative_prompt=None, **shown)
        assert difference(drawn(runner, resolved), expected) <= 1


def test_a_prompt_may_have_a_pictures_marks_and_be_too_long(models):
    runner, resolved = started(models, CASES["qwen21-turbo"].request)
    pipeline, told = runner.pipelines[0], []

    def picture(prompt):
        return jobs.pixels(pipeline(resolved.inputs, prompt, 0, tell=told.append).image)

    case = CASES["qwen21-turbo"]
    assert difference(picture("a <|image_pad|>"), case.stock(prompt="a < |image_pad|>")) <= 1
    assert not any(isinstance(update, Notice) for update in told)
    assert difference(picture("1" * 2043 + "2" * 900), case.stock(prompt="1" * 2043)) <= 1
    assert any("cut short" in update.text for update in told if isinstance(update, Notice))


@pytest.mark.parametrize("name", ["krea", "qwen21-turbo"])
def test_tiles_are_those_of_diffusers(models, name):
    case = replace(CASES[name], request=replace(CASES[name].request, size=(32, 768)))
    runner, resolved = started(models, case.request)
    made = runner.run(Draw(resolved.inputs, "a cat", 0, tile_vae=True), counting.SILENT).image
    pipe = case.make_pipe()
    whole = case.stock(pipe)
    pipe.vae.enable_tiling(512, 512, 384, 384)
    assert difference(jobs.pixels(made), case.stock(pipe)) <= 1
    assert difference(jobs.pixels(made), whole) > 1


@pytest.mark.parametrize("name", ["qwen", "qwen21-turbo"])
@torch.no_grad()
def test_a_preview_has_the_layout_of_its_latents(models, name):
    stack, pipe = describe(Selection(str(models / name))), CASES[name].make_pipe()
    side, channels = 128 // stack.vae_scale, pipe.vae.config.z_dim
    latents = torch.zeros(1, channels, side, 2 * side)
    latents[..., side:] = 1
    packed = pipe._pack_latents(latents, 1, channels, side, 2 * side)
    palette = Palette(pipe, stack, torch.device("cpu"))
    left, right = np.hsplit(jobs.pixels(palette.picture(packed, (256, 128))), 2)
    assert left.shape == (side, side, 3)
    assert np.ptp(left, axis=(0, 1)).max() == np.ptp(right, axis=(0, 1)).max() == 0
    assert difference(left, right) > 2


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("krea-2-turbo", "float16"),
        ("qwen-image-2.1", "float32"),
        ("qwen-image", "float32"),
        ("z-image-turbo", "float32"),
    ],
)
def test_a_family_that_overflows_float16_never_runs_in_it(model, dtype):
    stack, work = describe(Selection(model)), Workload(1024, 1024, controls=0, guided=False)

    def plan(**hardware):
        return traced.planner(stack, work, named_host("2xv100"), Hardware(**hardware)).plan()

    assert plan().dtypes["transformer"] == dtype
    if dtype == "float32":
        with pytest.raises(DoesNotFit, match="overflows float16"):
            plan(dtype="float16")


def test_fp8_leaves_a_blocks_table_of_modulations_alone(models):
    runner, _ = started(models, CASES["krea"].request, fp8=True)
    block = runner.pipelines[0].networks.models["transformer"].transformer_blocks[0]
    assert block.ff.up.weight.dtype == torch.float8_e4m3fn
    assert block.scale_shift_table.dtype == torch.float32


def test_kreas_norms_stay_as_wide_as_diffusers_keeps_them(models):
    runner, resolved = started(models, CASES["krea"].request, dtype="bfloat16")
    ours = runner.pipelines[0].networks.models["transformer"]
    stock = type(ours).from_pretrained(models / "krea/transformer", torch_dtype=torch.bfloat16)
    dtypes = {key: weight.dtype for key, weight in ours.named_parameters()}
    assert dtypes == {key: weight.dtype for key, weight in stock.named_parameters()}
    assert set(dtypes.values()) == {torch.bfloat16, torch.float32}
    assert drawn(runner, resolved).std() > 1


@torch.no_grad()
def test_an_edits_encoder_knows_the_rows_and_columns_of_a_picture(models):
    runner, resolved = started(models, CASES["qwen-edit"].request)
    pipeline, positions = runner.pipelines[0], []
    rotary = pipeline.networks.models["text_encoder"].language_model.rotary_emb

    def record(_, args):
        positions.append(args[1].cpu())
        raise StopRequested  # a megapixel's steps would take seconds

    rotary.register_forward_pre_hook(record)
    with pytest.raises(StopRequested):
        drawn(runner, resolved)
    times, rows, columns = positions[0][:, 0]
    assert (rows - times).max() == (columns - times).max() == 13  # of 14 x 14 tokens


def test_a_short_prompt_costs_less_than_a_padded_one(models):
    runner, resolved = started(models, CASES["krea"].request)
    flops = []
    for prompt in ("a cat", "1" * 507):
        virtual.machine.reset_counters()
        runner.run(Draw(resolved.inputs, prompt, 0), counting.SILENT)
        flops.append(virtual.machine.cards[0].flops)
    assert flops[0] < flops[1] / 4


@pytest.mark.parametrize(
    ("model", "net", "options", "words"),
    [
        ("qwen", "qwen-net", {"init_image": Image.new("RGB", (64, 64))}, "but not both"),
        ("z-image", "z-net", {"controls": (jobs.control(controlnet="z-net"),) * 2}, "one control"),
        ("krea", "z-net", {}, "takes no ControlNet"),
        ("z-image", "qwen-net", {}, "not one for Z-Image"),
    ],
)
def test_what_a_family_cannot_do_is_refused(models, model, net, options, words):
    request = qwen_cases.draw(model, jobs.control(controlnet=net), **options)
    with pytest.raises(BadInput, match=words):
        started(models, request)


@pytest.mark.parametrize(
    ("options", "streams_blocks"), [({"int8": True}, False), ({}, True)], ids=["int8", "bf16"]
)
def test_qwen_image_fits_two_3090s(options, streams_blocks):
    stack = describe(Selection("qwen-image"))
    work = Workload(1024, 1024, controls=0, guided=False, passes=2)
    plan = traced.planner(stack, work, named_host("2x3090"), Hardware(**options)).plan()
    blocks = {piece.name for piece in plan.pieces if piece.is_block}
    assert plan.fits and not plan.tile_vae and plan.cards_per_picture == 2
    assert any(blocks & rank.streamed for rank in plan.groups[0]) == streams_blocks
