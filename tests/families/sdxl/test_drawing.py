"""SDXL's drawing: its defaults, its ControlNets' files, and its word on the command line."""

import functools
import json
import shutil
from pathlib import Path

import diffusers
import pytest
from diffusers.loaders import single_file_utils as converters
from PIL import Image, PngImagePlugin

from shardstudio.checkpoints import Selection, catalog, describe
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.checkpoints.files.locate import locate
from shardstudio.checkpoints.library import Library
from shardstudio.cli.repeating import values_from
from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput, ModelError
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records.restoring import restore
from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Design, config_json
from shardstudio.requests.batches import Sweep
from shardstudio.requests.tasks import DrawRequest
from shardstudio.runtime.weights import files, loading
from shardstudio.settings import Settings
from tests import jobs, tiny
from tests.checkpoints import hollow, originals
from tests.pipelines.cases import CASES, sdxl
from tests.routing.helpers import run


@pytest.fixture
def subject(models):
    resolver = Resolver(Settings(models_dir=models), virtual=True)
    return lambda command="sdxl", **values: plans.subject(resolver, command, values, typical=True)


def test_a_plain_model_gets_drawing_settings_and_keeps_inpaintings_for_that(subject):
    def settings(request):
        return request.steps, request.guidance

    usual = subject().request
    assert (usual.model, usual.controls, *settings(usual)) == ("sdxl-base", (), 30, 5)
    assert settings(subject(model="sdxl").request) == (30, 5)
    for model in ("sdxl", "sdxl-base"):
        assert settings(subject("inpaint", model=model).request) == (20, 8)


@pytest.mark.parametrize(
    ("preprocess", "mode"), [(None, 3), ("depth", 1), ("soft-edge", 2), ("line-art", 3)]
)
def test_the_default_controlnet_is_the_familys_and_its_mode_follows_the_map(
    subject, preprocess, mode
):
    (control,) = subject(
        "flux", model="sdxl-base", controls=[{"preprocess": preprocess}]
    ).request.controls
    assert (control.controlnet, control.mode, control.scale) == ("sdxl-union", mode, 1)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model": "sdxl-inpaint"}, "is an SDXL inpainting model, not"),
        ({"controls": [{"controlnet": "union-pro-2"}]}, "not one for SDXL.*sdxl-union"),
        ({"model": "flux-dev", "controls": [{"controlnet": "sdxl-union"}]}, "not one for Flux"),
        ({"controls": [{"controlnet": "sdxl-plain"}]}, "SDXL model of another size"),
        ({"controls": [{"preprocess": "none"}]}, "mode is missing.*0 pose.*5 segment\\.$"),
        ({"controls": [{"mode": 6}]}, "mode is 6"),
        (
            {
                "model": "sdxl",
                "controls": [{"controlnet": n} for n in ("sdxl-plain", "sdxl-modes")],
            },
            "cannot be mixed",
        ),
        ({"sampler": "lcm", "steps": 51}, "at most 50"),
        ({"model": "sdxl", "clip_skip": 4}, "allow 3 at most"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_its_reason(subject, values, words):
    with pytest.raises((BadInput, ModelError), match=words):
        subject(**values)


@pytest.mark.parametrize("model", ["flux-dev", "klein-4b"])
def test_another_family_says_what_it_leaves_out(subject, model):
    values = {"negative_prompt": "dog", "sampler": "lcm", "clip_skip": 3, "controls": []}
    asked = subject("flux", model=model, **values)
    words = "no negative prompt", "not lcm", "no clip skip"
    assert [word in notice for word, notice in zip(words, asked.notices, strict=True)] == [True] * 3
    assert (asked.request.negative_prompt, asked.inputs.sampler) == ("", "default")


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("DPM++ 2M Karras", "dpm++-2m-karras"),
        ("DPM++ 2M", "dpm++-2m"),
        ("dpm++ 2m sde karras", "dpm++-2m-sde-karras"),
        ("DPM++ SDE Karras", "dpm++-sde-karras"),
        ("Euler a", "euler-a"),
        ("Euler", "euler"),
        ("Euler SGM Uniform", "euler-trailing"),
        ("euler_ancestral", "euler-a"),
        ("LCM", "lcm"),
        ("Default", "default"),
    ],
)
def test_a_sampler_may_be_spelt_as_forge_does(typed, ours):
    assert DrawRequest(sampler=typed).sampler == ours
    assert Sweep.parse(DrawRequest, f"sampler={typed}").values == (ours,)


def test_a_sampler_that_is_not_here_is_not_taken_for_a_like_one():
    with pytest.raises(BadInput, match="is unknown"):
        DrawRequest(sampler="DPM++ 3M SDE")


def original_controlnet(net):
    """By diffusers' own table of the original names."""
    names = converters.DIFFUSERS_TO_LDM_MAPPING["controlnet"]["layers"]
    pairs = [(f"controlnet_down_blocks.{n}.", f"zero_convs.{n}.0.") for n in range(6)]
    pairs += [
        (f"controlnet_cond_embedding.blocks.{n}.", f"input_hint_block.{2 * n + 2}.")
        for n in range(6)
    ]
    pairs += [("controlnet_mid_block", "middle_block_out.0")]
    state = {
        names.get(k, k) if "cond_embedding" in k else k: v for k, v in net.state_dict().items()
    }
    state = {originals.renamed(key, pairs): value for key, value in state.items()}
    return originals.under("control_model.", originals.original_unet(state))


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("sdxl-img2img-net", lambda: original_controlnet(tiny.sdxl_controlnet())),
        ("sdxl-img2img-union", lambda: tiny.sdxl_union().state_dict()),
    ],
)
def test_single_files_give_the_picture_of_their_folders(engines, models, tmp_path, name, tensors):
    case = CASES[name]
    model = originals.save(originals.sdxl_file(case.make_pipe()), tmp_path / "model.safetensors")
    net = originals.save(tensors(), tmp_path / "net.safetensors")
    (control,) = case.request.controls
    control = jobs.control(controlnet=str(net), end=control.end, mode=control.mode)
    start = {"init_image": tiny.picture(), "strength": 0.6, "steps": 4}
    request = sdxl(control, model=str(model), base="sdxl", **start)
    (made,) = jobs.pictures(engines().submit(request))
    assert jobs.difference(made, case.stock()) <= 1


_PLAIN = {"_class_name": "ControlNetModel"}
_NO_ATTENTION = {"down_block_types": ("DownBlock2D",) * 3, "mid_block_type": "UNetMidBlock2D"}
_SMALL = {"down_block_types": ("DownBlock2D",) * 3, "transformer_layers_per_block": (0, 0, 0)}
_MID = {"transformer_layers_per_block": (0, 0, 1)}


@pytest.mark.parametrize("naming", [0, 1], ids=["diffusers", "original"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"num_control_type": 8}, _PLAIN, _PLAIN | _NO_ATTENTION, _PLAIN | _SMALL, _PLAIN | _MID],
    ids=["union", "promax", "plain", "no-attention", "small", "mid"],
)
def test_a_full_size_controlnet_is_told_from_its_shapes(tmp_path, changes, naming):
    shapes = hollow.original("sdxl-union", "control_model." * naming, naming, **changes)
    file = hollow.write(tmp_path / "net.safetensors", shapes)
    assert identify_file(file) == (("controlnet",), ("sdxl",))
    part = describe(Selection("sdxl-base", (str(file),))).networks["controlnet"]
    layout = files.layout_of(loading.build(part))
    assert layout == files.layout_of(hollow.built("sdxl-union", **changes))
    stored = {key: weight.shape for key, weight in part.stored().items()}
    assert {found.key for found in locate(part, layout, stored).values()} == stored.keys()
    if not changes:
        assert profile_store.shipped(Design(part.class_name, config_json(part.config)))


def test_promax_is_listed_beside_the_folder_that_it_is_published_in(models, tmp_path):
    folder = shutil.copytree(models / "sdxl-modes", tmp_path / "union")
    for name in ("diffusion_pytorch_model_promax", "diffusion_pytorch_model.fp16"):
        shutil.copy(folder / "diffusion_pytorch_model.safetensors", folder / f"{name}.safetensors")
    listed = [choice.name for choice in Library(Settings(models_dir=tmp_path)).own]
    assert listed == ["union", "union/diffusion_pytorch_model_promax.safetensors"]


def test_a_visitor_is_told_only_of_controlnets_that_suit_the_model():
    resolver = Resolver(Settings(offer=("flux-dev", "sdxl-base", "union-pro-2")))
    with pytest.raises(BadInput, match="not offered here, nor is any other"):
        plans.subject(resolver, "sdxl", {"controls": [{}]}, owner=False)


def forge_picture(path, model):
    info = PngImagePlugin.PngInfo()
    settings = f"Steps: 3, Sampler: Euler a, CFG scale: 2, Size: 40x40, Model: {model}"
    info.add_text("parameters", f"a cat\nNegative prompt: dog\n{settings}, Clip skip: 3")
    Image.new("RGB", (8, 8)).save(path, pnginfo=info)
    return path


@pytest.mark.parametrize("command", ["flux", "sdxl"])
def test_another_tools_picture_is_read_for_the_model_that_is_named(tmp_path, command):
    picture = forge_picture(tmp_path / "forge.png", "not-here")
    values = values_from(picture, command, {"model": "sdxl-base"}, Settings(), print)
    taken = [values[name] for name in ("negative_prompt", "sampler", "clip_skip", "size")]
    assert taken == ["dog", "euler-a", 3, (40, 40)]


@pytest.mark.parametrize(
    ("model", "demo", "task", "stand_in"),
    [
        ("juggernaut", False, "flux", "sdxl-base"),
        ("juggernaut", True, "inpaint", None),  # no demo model draws with SDXL
        ("my-klein", True, "flux", None),
    ],
)
def test_a_picture_whose_model_is_not_here_goes_to_its_task(tmp_path, model, demo, task, stand_in):
    find = functools.partial(Library(Settings(demo=demo)).named, owner=True)
    request = restore(forge_picture(tmp_path / "forge.png", model), find).request
    assert (request.kind, request.model) == (task, stand_in)


def test_the_catalogs_union_has_the_published_size():
    config = catalog.architectures()["sdxl-union"]
    weights = diffusers.ControlNetUnionModel.num_parameters(hollow.built("sdxl-union"))
    assert (config["num_control_type"], round(2 * weights / 1e9, 1)) == (6, 2.5)


def test_generate_sdxl_draws_with_lcm_and_repeats_its_picture(cli, models, tmp_path):
    shared = "--virtual-gpus", 2, "--models-dir", models, "--out", tmp_path
    flags = [
        "--model",
        "sdxl",
        "--prompt",
        "cat",
        "--steps",
        "3",
        "--guidance",
        "3.5",
        "--seed",
        "0",
        "--clip-skip",
        "3",
    ]
    code, output, errors = cli("generate", "sdxl", *shared, *flags, "--sampler", "LCM")
    assert code == 0, errors
    pipe = CASES["sdxl-text"].make_pipe()
    pipe.scheduler = diffusers.LCMScheduler.from_config(pipe.scheduler.config)
    expected = run(pipe, prompt="cat", num_inference_steps=3, clip_skip=1, output_type="pil")[0]
    path = Path(output.strip())
    assert jobs.difference(jobs.pixels(path), jobs.pixels(expected)) <= 1
    assert path.name.endswith("-sdxl-000-0.png")
    with Image.open(path) as picture:
        assert "Sampler: LCM" in picture.info["parameters"]
        assert "Clip skip: 3" in picture.info["parameters"]
    code, output, errors = cli("generate", "sdxl", *shared, "--from", path)
    assert code == 0, errors
    assert read_record(Path(output.strip())) == read_record(path)


def test_plan_sdxl_splits_the_controlnet_too(cli):
    flags = "--assume-gpus", "2x3090", "--controlnet", "sdxl-union", "--json"
    plan = json.loads(cli("plan", "sdxl", *flags)[1])
    assert (plan["fits"], plan["strategy"]) == (True, "guidance")
