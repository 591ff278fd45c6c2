"""Upscaling through the engine: stock diffusers' tiles, on any number of cards, despite faults."""

import json
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, PngImagePlugin

from shardstudio.engine.fleet.processes import Workers
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.events import TILES, Cancelled, Done, Progress, Saved
from shardstudio.imaging.metadata.png_record import read_record, read_settings
from shardstudio.imaging.tiles import TileFolder
from shardstudio.pipelines.pipeline import no_map
from shardstudio.pipelines.records.request_records import request_of
from shardstudio.pipelines.upscaling import tile_inputs
from shardstudio.protocol import Draw
from shardstudio.requests.tasks import Lora, Steering
from shardstudio.requests.tiling import Tiling
from shardstudio.requests.upscale import UpscaleRequest
from shardstudio.settings import Settings
from tests import jobs, tiny
from tests.engine.test_pictures import pids
from tests.imaging.io.test_writing import P3
from tests.jobs import difference, pictures
from tests.pipelines import cases, qwen_cases
from tests.ui.serving import ROOT

PICTURE = tiny.picture(28, 26)
LANCZOS = Image.Resampling.LANCZOS


def upscale(**options):
    own = {"model": "flux", "image": PICTURE, "size": (32, 32), "steps": 4, "strength": 0.5}
    return UpscaleRequest(**jobs.SHARED | own | options)


def by_stock(request, draw, folder):
    """``draw`` gets a tile and its generator."""
    size = tuple(round(request.scale * side) for side in request.image.size)
    tiles = TileFolder(folder, Tiling.of_tiles(size, request.size))
    tiles.cut(request.image.resize(size, LANCZOS))
    for number in range(tiles.tiling.count):
        seed = int(np.random.SeedSequence([request.seed, number]).generate_state(1)[0])
        drawn = draw(tiles.read(number), torch.Generator().manual_seed(seed))
        tiles.replace(number, Image.fromarray(drawn.astype(np.uint8)))
    return jobs.pixels(tiles.joined())


def test_the_tiles_are_stocks_with_a_lora_and_a_control_on_any_number_of_cards(
    engines, models, tmp_path
):
    control = Steering(controlnet="union", scale=0.8, end=0.7)
    request = upscale(controls=(control,), loras=(Lora("flux-lora-1.safetensors"),))
    case = cases.CASES["img2img-control"]
    pipe = case.make_pipe()
    pipe.load_lora_weights(models / "flux-lora-1.safetensors")

    def draw(tile, generator):
        return case.stock(pipe, image=tile, control_image=[tile], generator=generator, strength=0.5)

    expected, engine = by_stock(request, draw, tmp_path), engines(1)
    events = list(engine.submit(request).events())
    (saved,) = (event for event in events if isinstance(event, Saved))
    alone = jobs.pixels(saved.path)
    assert difference(alone, expected) <= 1
    assert difference(alone, jobs.pixels(PICTURE.resize((56, 52), LANCZOS))) > 20
    counted = {(e.done, e.total) for e in events if isinstance(e, Progress) and e.stage == TILES}
    assert {total for _, total in counted} == {4} and len(counted) > 1
    assert not list((engine.store.root / "tiles").rglob("*"))

    restored = request_of(record := read_record(saved.path))
    assert (restored.controls[0].preprocess, restored.controls[0].mode) == ("tile", 1)
    assert (record["result_size"], restored.size, restored.strength) == ([56, 52], (32, 32), 0.5)
    spread = engines(3, strategy="replicas")
    assert difference(pictures(spread.submit(replace(restored, image=PICTURE)))[0], alone) == 0
    assert spread.last_done.busy_seconds.keys() == {0, 1, 2}


@pytest.mark.parametrize(
    "case",
    [cases.CASES["sdxl-img2img"], *(qwen_cases.CASES[f"{n}-img2img"] for n in ("qwen", "z-image"))],
    ids=lambda case: case.request.model,
)
def test_every_model_that_takes_an_init_image_upscales(engines, tmp_path, case):
    side, drawing = case.request.init_image.width, case.request
    shared = {
        name: getattr(drawing, name)
        for name in ("model", "strength", "guidance", "negative_prompt")
    }
    picture, pipe = tiny.picture(3 * side // 4, side // 2), case.make_pipe()
    request = upscale(**shared, sampler=drawing.sampler, image=picture, size=(side, side))
    expected = by_stock(request, lambda t, g: case.stock(pipe, image=t, generator=g), tmp_path)
    assert difference(pictures(engines().submit(request))[0], expected) <= 1


def test_a_killed_worker_costs_one_tile_and_a_cancel_leaves_none(engines, monkeypatch):
    engine, seeds, run = engines(1), [], Workers.run
    request = upscale(scale=3, steps=2)
    (expected,) = pictures(engine.submit(request))

    def dying_twice(group, task, *more):
        if isinstance(task, Draw):
            seeds.append(task.seed)
            if len(seeds) in (3, 7):
                psutil.Process(pids(engine)[0]).kill()
        return run(group, task, *more)

    monkeypatch.setattr(Workers, "run", dying_twice)
    assert difference(pictures(engine.submit(request))[0], expected) == 0
    assert (len(seeds), len(set(seeds))) == (11, 9)
    job = engine.submit(upscale(scale=4, count=2))
    next(e for e in job.events() if isinstance(e, Progress) and e.stage == TILES and e.done)
    assert engine.counts()["owner"].pictures == 2
    engine.cancel(job)
    assert jobs.ending(job) == Cancelled() and not list((engine.store.root / "tiles").rglob("*"))


def test_strength_zero_only_enlarges_and_keeps_alpha_and_profile(engines, tmp_path):
    alpha = Image.linear_gradient("L").resize(PICTURE.size).point(lambda level: max(level, 30))
    Image.merge("RGBA", (*PICTURE.split(), alpha)).save(tmp_path / "a.png", icc_profile=P3)
    engine = engines()
    request = upscale(image=tmp_path / "a.png", strength=0, scale=2.5, model="flux-dev")
    *_, saved, done = engine.submit(request).events()
    assert isinstance(done, Done) and not engine.fleet.deployments
    with Image.open(saved.path) as made:
        assert made.info["icc_profile"] == P3
        assert np.array_equal(made.convert("RGB"), PICTURE.resize((70, 65), LANCZOS))
        assert np.array_equal(made.getchannel("A"), alpha.resize((70, 65), LANCZOS))


def test_the_prompt_defaults_to_each_pictures_own(models, tmp_path):
    def prompts(text, **options):
        info = PngImagePlugin.PngInfo()
        info.add_text("parameters", text)
        PICTURE.save(tmp_path / "a.png", pnginfo=info)
        request = upscale(**{"image": tmp_path / "a.png", "prompts": ("",)} | options)
        return Resolver(Settings(models_dir=models)).resolve(request, True, no_map).request.prompts

    forge = "a fox <lora:gone:1>\nSteps: 20, Sampler: Euler, CFG scale: 7, Seed: 1"
    assert prompts(forge) == ("a fox",) and prompts(forge, prompts=("a cat",)) == ("a cat",)
    assert prompts("no settings") == ("",)
    ours = ROOT / "tests/released/flux.png"
    assert prompts("", image=ours) == (read_record(ours)["prompt"],)


def test_a_map_that_takes_a_model_is_made_once_of_the_whole_picture(models):
    def ramp(picture, control, size, fit):
        asked.append(size)
        return Image.linear_gradient("L").resize(size).convert("RGB")

    asked, control = [], Steering(controlnet="union", preprocess="depth")
    request = upscale(controls=(control,), image=tiny.picture(16, 64), scale=1.25)
    inputs = Resolver(Settings(models_dir=models)).resolve(request, True, ramp).inputs
    tile = Image.new("RGB", (20, 32))
    maps = [tile_inputs(inputs, n, tile).controls[0].image for n in range(inputs.tiling.count)]
    assert len(asked) == 1 and {each.size for each in maps} == {inputs.size}
    assert [np.mean(each) for each in maps] == pytest.approx([51, 128, 204], abs=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": Image.new("L", (3000, 8)), "scale": 4}, "limit of 8,192. Use a scale of 2.73"),
        ({"image": Image.new("L", (500, 500))}, "1,296 tiles of 32x32, over the limit of 1,024"),
        ({"model": "klein"}, "is a FLUX.2 klein model, not"),
        ({"model": "qwen", "controls": [{"controlnet": "qwen-net"}]}, "without a control"),
        ({"model": "flux-dev", "controls": [{"preprocess": "tile"}]}, "ControlNet union-pro, or"),
        ({"upscaler": "4x-gone.pth"}, "'4x-gone.pth' is not here"),
    ],
)
def test_what_cannot_be_upscaled_is_refused_at_once(engines, options, message):
    with pytest.raises(BadInput, match=message):
        engines().submit(upscale(**options))


def test_a_visitors_tiles_count_as_pictures_and_a_huge_drawing_points_here(engines):
    engine = engines()
    engine.pause(True)
    with pytest.raises(BadInput, match="68 tiles, over the limit of 64"):
        engine.submit(upscale(count=17), "visitor")
    with pytest.raises(BadInput, match=r"and then Upscale \(`generate upscale`\)"):
        engine.submit(jobs.flux(size=(4096, 4096)))

    def is_pointed(size):
        notices = engine.subject("flux", {"model": "flux-dev", "size": size}, True).notices
        return any("generate upscale" in text for text in notices)

    assert is_pointed((2048, 2048)) and not is_pointed((1536, 1536))


def test_a_plan_spreads_sixteen_tiles_over_all_cards(cli, tmp_path):
    Image.new("RGB", (1024, 1024)).save(tmp_path / "a.png")
    flags = "plan", "upscale", "--model", "sdxl-base", "--image", tmp_path / "a.png", "--scale", 4

    def plan(cards):
        return json.loads(cli(*flags, "--assume-gpus", cards, "--json")[1])

    one, two, four = map(plan, ("3090", "2x3090", "4x3090"))
    assert (four["tiles"], four["strategy"], len(four["groups"])) == (16, "replicas", 4)
    gains = [one["estimated_batch_seconds"] / p["estimated_batch_seconds"] for p in (two, four)]
    assert gains[0] >= 1.9 and gains[1] >= 3.6
    assert "16 tiles of 1120x1120" in cli(*flags, "--assume-gpus", "3090")[1]
    assert "no model loads" in cli(*flags, "--assume-gpus", "3090", "--strength", 0)[1]


@pytest.mark.parametrize("own", ["", "a fox\nSteps: 20, Sampler: Euler, Seed: 42, Model: foo"])
def test_a_picture_that_is_only_enlarged_names_no_model_that_did_not_draw_it(
    engines, tmp_path, own
):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", own)
    PICTURE.save(tmp_path / "a.png", pnginfo=info)
    request = upscale(image=tmp_path / "a.png", strength=0, prompts=("",))
    *_, saved, _ = engines().submit(request).events()
    enlarged = "Postprocess upscale by: 2.0, Postprocess upscaler: Lanczos"
    assert read_settings(saved.path)["parameters"] == ", ".join(filter(None, (own, enlarged)))
