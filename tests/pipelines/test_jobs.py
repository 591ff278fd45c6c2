"""Each job gives stock diffusers' picture, however it is placed."""

import functools
import itertools
import random
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from shardstudio.checkpoints import resolve
from shardstudio.engine.fleet import profiles
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.events import Progress, Saved
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.planning import Arrangement, assumed
from shardstudio.planning.cost.graph import Mode
from shardstudio.protocol import Draw, Load
from shardstudio.requests.tasks import Lora
from shardstudio.runtime import virtual
from shardstudio.settings import Hardware, Settings
from shardstudio.worker.runner import Runner
from tests import jobs, tiny
from tests.jobs import control, difference, pictures
from tests.pipelines import cases, qwen_cases
from tests.pipelines.cases import FIRST, SECOND, THIRD, edit
from tests.planning.counting import SILENT

CASES = cases.CASES | qwen_cases.CASES


def as_given(picture, *_):
    return picture.rgb


def loaded(models, request, host, hardware, arrange=lambda plan: plan):
    resolved = Resolver(Settings(models_dir=models)).resolve(request, True, as_given)
    stack = resolve(resolved.selection)
    plan = arrange(profiles.planner(stack, resolved.work, host, hardware).plan())
    runner = Runner(Load(stack, host, hardware, plan))
    return runner, resolved


def drawn(runner, resolved):
    image = runner.run(Draw(resolved.inputs, "a cat", 0), SILENT).image
    return jobs.pixels(resolved.pipeline.finisher(resolved.request, resolved.stack)(image))


@pytest.mark.parametrize("name", [*map(qwen_cases.marked, CASES)])
def test_random_placements_over_links_that_corrupt_every_direct_copy(models, name):
    case, choose = CASES[name], random.Random(name)
    expected, host = case.stock(), assumed([2**28] * 4, "vgpu")

    def scattered(plan):
        cards = {piece.name: choose.randrange(4) for piece in plan.pieces}
        may_stream = (p.name for p in plan.pieces if p.is_block or "text" in p.component)
        streamed = frozenset(name for name in may_stream if choose.random() < 0.3)
        home = choose.choice(sorted(cards.values()))
        mode = Mode(choose.random() < 0.5, control_beside="control" in name)
        return replace(plan, groups=((Arrangement(cards, home, streamed),),), mode=mode)

    for _ in range(3):
        hardware = Hardware(strategy="stages", via_host=True)
        runner, resolved = loaded(models, case.request, host, hardware, scattered)
        virtual.machine.corrupt_links.update(itertools.permutations(range(4), 2))
        runner.start(SILENT)
        assert difference(drawn(runner, resolved), expected) <= 1
    assert difference(expected, case.stock(prompt="dog " * 20)) > 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("klein-edit", {"image": [SECOND, FIRST, THIRD]}),
        ("klein-edit", {"image": [FIRST, SECOND]}),
        ("klein-guided", {"guidance_scale": 1.0}),
        ("kontext", {"image": tiny.picture(seed=9)}),
        ("sdxl-text", {"clip_skip": None}),
        ("sdxl-text", {"negative_prompt": None}),
        ("sdxl-two-nets", {"image": [tiny.picture(seed=1), tiny.picture(seed=9)]}),
        ("sdxl-two-nets", {"control_guidance_start": [0.0, 0.0]}),
        ("sdxl-union-twice", {"control_mode": [1, 2]}),
        ("sdxl-union-twice", {"control_image": [tiny.picture(seed=1), tiny.picture(seed=9)]}),
        ("krea-raw", {"guidance_scale": 3.5}),
        ("krea-raw", {"negative_prompt": ""}),
        ("qwen21-edit", {"image": [qwen_cases.CUT_OUT.convert("RGB"), qwen_cases.WIDE]}),
        ("qwen21-edit", {"image": [qwen_cases.WIDE, qwen_cases.CUT_OUT]}),
        ("qwen-union", {"control_guidance_start": [0.0, 0.0]}),
        ("qwen-union", {"control_image": [qwen_cases.MAP] * 2}),
        ("z-image-union-1", {"control_image": qwen_cases.OTHER_MAP}),
        ("z-image-union-2", {"control_image": qwen_cases.OTHER_MAP}),
        ("z-image-union-2", {"negative_prompt": ""}),
        pytest.param("qwen-edit", {"image": [Image.new("RGB", (64, 64))]}, marks=pytest.mark.slow),
        ("fill", {"mask_image": ImageOps.invert(tiny.mask())}),
    ],
)
def test_the_small_models_notice_what_the_comparisons_must(name, change):
    assert difference(CASES[name].stock(), CASES[name].stock(**change)) > 2


@pytest.mark.parametrize("name", [*cases.CASES, "krea-raw"])
def test_float16_beside_a_vae_in_float32(models, name):
    case, host = CASES[name], assumed([2**28] * 2, "vgpu")
    runner, resolved = loaded(
        models, case.request, host, Hardware(strategy="stages", dtype="float16")
    )
    runner.start(SILENT)
    assert runner.pipelines[0].networks.dtype("vae") == torch.float32
    assert drawn(runner, resolved).std() > 1


@functools.cache
def stock_with_lora(models, name):
    """The picture without it, and those of two seeds with it."""
    case = CASES[name]
    pipe = case.make_pipe()
    plain = case.stock(pipe)
    pipe.load_lora_weights(load_file(models / case.lora), adapter_name="a")
    pipe.set_adapters(["a"], [0.8])
    generators = (torch.Generator().manual_seed(seed) for seed in (0, 1))
    return plain, [case.stock(pipe, generator=generator) for generator in generators]


def check_job(engine, models, name):
    """With a LoRA and previews, two at a time, and restored from its PNG."""
    case = CASES[name]
    plain, expected = stock_with_lora(models, name)
    request = replace(case.request, loras=(Lora(case.lora, 0.8),), count=2)
    events = list(engine.submit(request, previews=True).events())
    paths = {event.seed: event.path for event in events if isinstance(event, Saved)}
    assert sorted(paths) == [0, 1], events[-1]
    for seed, path in paths.items():
        assert difference(jobs.pixels(path), expected[seed]) <= 1
    assert difference(jobs.pixels(paths[0]), plain) > 2
    assert any(isinstance(event, Progress) and event.preview for event in events)
    restored = request_records.request_of(read_record(paths[1]))
    assert (type(restored), restored.seed, restored.loras) == (type(request), 1, request.loras)
    for field in ("prompts", "model", "steps", "guidance", "strength"):
        assert getattr(restored, field, None) == getattr(request, field, None)


def workers(engine):
    return [pid for each in engine.fleet.deployments for group in each.groups for pid in group.pids]


@pytest.mark.parametrize("strategy", ["stages", "tensor", "sequence"])
def test_the_jobs_of_one_flux_model_share_its_workers(engines, models, strategy):
    engine, seen = engines(strategy=strategy), set()
    for name in ("img2img-control", "text", "img2img", "flux-inpaint"):
        check_job(engine, models, name)
        seen.add(tuple(workers(engine)))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("kontext", "tensor"),
        ("kontext", "sequence"),
        ("klein-edit", "stages"),
        ("klein-edit", "sequence"),
        ("klein-guided", "replicas"),
    ],
)
def test_editing_through_the_engine(engines, models, name, strategy):
    check_job(engines(strategy=strategy), models, name)


@pytest.mark.parametrize(
    ("strategy", "names"),
    [
        ("guidance", ["sdxl-union-twice", "sdxl-img2img-union", "sdxl-text"]),
        ("guidance", ["sdxl-two-nets"]),
        ("stages", ["sdxl-img2img-net", "sdxl-img2img"]),
    ],
)
def test_the_drawing_jobs_of_one_sdxl_model_share_its_workers(engines, models, strategy, names):
    engine, seen = engines(strategy=strategy), set()
    for name in names:
        check_job(engine, models, name)
        seen.add(tuple(workers(engine)))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("strategy", "names"),
    [
        ("stages", ["krea-raw"]),
        ("stages", ["qwen21-edit"]),
        ("stages", ["qwen-union", "qwen-img2img", "qwen-inpaint"]),
        ("stages", ["z-image-union-2", "z-image-inpaint"]),
        ("sequence", ["qwen21-turbo"]),
        ("guidance", ["z-image-img2img"]),
        ("replicas", ["krea"]),
    ],
)
def test_the_jobs_of_one_model_with_a_qwen_encoder_share_its_workers(
    engines, models, strategy, names
):
    engine, seen = engines(strategy=strategy), set()
    for name in names:
        check_job(engine, models, name)
        seen.add(tuple(workers(engine)))
    assert len(seen) == 1


def test_fill_through_the_engine(engines, models):
    check_job(engines(3), models, "fill")


def test_no_controlnet_is_loaded_without_a_control_and_one_at_scale_0_changes_nothing(engines):
    engine = engines()
    off = control(controlnet="someone/not-there", image=tiny.picture(seed=5), scale=0)
    bare, switched_off = (pictures(engine.submit(jobs.flux(controls=c)))[0] for c in ((), (off,)))
    assert engine.fleet.deployments[0].stack.controlnets == []
    assert difference(bare, switched_off) == 0
    alone = pictures(engine.submit(jobs.flux()))[0]
    for controls in ((control(), off), (off, control())):
        assert difference(pictures(engine.submit(jobs.flux(controls=controls)))[0], alone) == 0
    assert difference(alone, bare) > 2


def test_the_fp8_and_block_cache_switches_reach_the_new_jobs(models):
    host = assumed([2**28] * 2, "vgpu")
    for request, switch in (
        (edit("kontext", tiny.picture(), steps=5), {"block_cache": 0.9}),
        (CASES["klein-edit"].request, {"fp8": True}),
    ):
        made = []
        for options in ({}, switch):
            runner, resolved = loaded(models, request, host, Hardware(strategy="stages", **options))
            runner.start(SILENT)
            made.append(drawn(runner, resolved))
        assert 0 < abs(made[0] - made[1]).mean() < 10


def _blocks_only(weights):
    return {key: value for key, value in weights.items() if "transformer_blocks" in key}


def _one_block_further(weights):
    last = max(int(key.split(".")[2]) for key in weights if ".transformer_blocks." in key)
    old, new = (f".transformer_blocks.{index}." for index in (last, last + 1))
    return {key.replace(old, new): value for key, value in weights.items()}


@pytest.mark.parametrize(
    ("model", "made_for", "change", "words"),
    [
        ("klein", "flux", _blocks_only, "made for another model"),
        ("flux", "klein", _blocks_only, "made for another model"),
        ("flux", "klein", dict, "made for another model"),
        ("klein", "klein", _one_block_further, "made for another model"),
        ("flux", "fill", dict, "needs a Fill model"),
    ],
)
def test_a_lora_that_fits_only_in_part_is_refused(models, tmp_path, model, made_for, change, words):
    file = tmp_path / "other.safetensors"
    weights = tiny.lora(getattr(tiny, made_for)())
    save_file(change({k: v for k, v in weights.items() if k.startswith("transformer")}), file)
    request = jobs.flux(model=model, controls=())
    runner, resolved = loaded(models, request, assumed([2**28], "vgpu"), Hardware())
    runner.start(SILENT)
    before = drawn(runner, resolved)
    with_lora = replace(resolved, inputs=replace(resolved.inputs, loras=(Lora(str(file)),)))
    with pytest.raises(BadInput, match=words):
        drawn(runner, with_lora)
    assert difference(drawn(runner, resolved), before) == 0
