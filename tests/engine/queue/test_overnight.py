"""Folders, sweeps and repeated pictures, through the engine and through ``generate``."""

import contextlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.planning import assumed
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.tasks import Lora
from shardstudio.settings import ASSETS
from shardstudio.store import Store
from tests import jobs, tiny
from tests.jobs import difference, pictures, pixels
from tests.released.test_release import HERE as RELEASED

DEMO = "--demo", "--virtual-gpus", 2
EXAMPLES = ASSETS / "examples"


def test_each_picture_of_a_sweep_is_the_one_that_its_settings_give_and_one_load_serves(engines):
    engine, lora = engines(), "flux-lora-1.safetensors"
    sweeps = Sweep("control_scale", (0.0, 0.9)), Sweep("lora_weight", (0.2, 1.0))
    job = engine.submit(Batch(jobs.flux(prompts=(f"a cat <lora:{lora}:3>",)), sweeps=sweeps))
    loaded = jobs.wait_until(lambda: job.placed).deployment
    *made, grid = pictures(job)
    assert job.placed.deployment is loaded
    alone = [
        jobs.flux(controls=(jobs.control(scale=scale),), loras=(Lora(lora, weight),))
        for weight in (0.2, 1.0)
        for scale in (0.0, 0.9)
    ]
    expected = [pictures(engine.submit(request))[0] for request in alone]
    assert list(map(difference, made, expected)) == [0] * 4
    assert min(difference(made[0], other) for other in made[1:]) > 1
    assert grid.size > 4 * made[0].size


def test_one_load_serves_a_sweep_of_sizes_on_a_tight_card(engines):
    engine, sweep = engines(host=assumed([12 * 2**20], "vgpu")), Sweep("size", ("64x64", "192x192"))
    job = engine.submit(Batch(jobs.inpaint(model="demo-inpaint", steps=2), sweeps=(sweep,)))
    loaded = jobs.wait_until(lambda: job.placed).deployment
    assert len(pictures(job)) == 3
    assert job.placed.deployment is loaded


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        (Sweep("steps", (2, 151)), "Steps is 151, over the limit"),
        (Sweep("guidance", (1.0, 99.0)), "guidance is 99"),
        (Sweep("size", ("32x32", "50x32")), "multiple of 16"),
        (Sweep("lora_weight", (1.0,)), "needs a LoRA"),
        (Sweep("seed", (1, 2**53 - 1)), "Seed plus Count"),
    ],
)
def test_a_wrong_value_is_refused_before_the_first_picture(engines, sweep, words):
    with pytest.raises(BadInput, match=words):
        engines().submit(Batch(jobs.flux(count=2), sweeps=(sweep,)))


def test_a_sweep_may_not_switch_one_of_two_controlnets_off(engines, models, tmp_path):
    other = shutil.copytree(models / "plain", tmp_path / "other")
    controls = jobs.control(), jobs.control(controlnet=str(other))
    batch = Batch(jobs.flux(controls=controls), sweeps=(Sweep("control_scale", (1.0, 0.0)),))
    with pytest.raises(BadInput, match="leaves one of the two ControlNets out"):
        engines().submit(batch)


def test_sizes_that_do_not_fit_cost_only_their_own_pictures(engines):
    sweeps = Sweep("steps", (2, 3, 4)), Sweep("size", ("2048x2048", "64x64"))
    engine = engines(host=assumed([12 * 2**20], "vgpu"))
    job = engine.submit(Batch(jobs.inpaint(model="demo-inpaint"), sweeps=sweeps))
    assert jobs.ending(job).message.startswith(
        "3 of 6 pictures could not be made. steps 2, size 2048"
    )


@pytest.mark.posix  # a name has a line break
def test_a_folder_goes_on_past_a_bad_file_and_results_are_named_after_theirs(cli, tmp_path):
    photos, masks = tmp_path / "photos", tmp_path / "masks"
    photos.mkdir(), masks.mkdir()
    for name, colour in (("20200101-120000", "red"), ("b", "lime"), ("c\n d", "blue")):
        Image.new("RGB", (80, 64), colour).save(photos / f"{name}.bmp")
        tiny.mask().resize((80, 64)).save(masks / f"{name}.png")
    Image.new("L", (80, 64)).save(masks / "b.png")
    flags = "--image", photos, "--mask", masks, "--steps", 2, "--seed", 3, "--out", tmp_path / "out"
    code, output, errors = cli("generate", "inpaint", *DEMO, *flags)
    made = sorted(map(Path, output.splitlines()))
    assert [path.name for path in made] == [
        "20200101_120000-inpaint-000-3.png",
        "c_ d-inpaint-002-3.png",
    ]
    assert [tuple(pixels(path)[0, 0]) for path in made] == [(255, 0, 0), (0, 0, 255)]
    assert (code, errors.count("Starting a worker")) == (2, 1)
    assert "error: 1 of 3 pictures could not be made. 'b.bmp': The mask is empty" in errors


def test_from_repeats_a_picture_of_the_release_and_flags_change_it(cli, tmp_path):
    png, common = RELEASED / "two-controls.png", (*DEMO, "--out", tmp_path)
    for task, source, words in (
        ("flux", png, "a file that it does not hold. Give it with --image"),
        ("edit", png, "was made by `generate flux`"),
        ("flux", tmp_path / "gone.png", "is not a file"),
    ):
        code, _, errors = cli("generate", task, "--from", source, *common)
        assert (code, words in errors) == (2, True)
    flags = "--from", png, "--image", EXAMPLES / "shapes-2.png", "--sweep", "steps=4,1"
    code, output, errors = cli("generate", "flux", *flags, *common)
    same, other = sorted(
        map(Path, output.splitlines()), key=lambda path: -read_record(path)["steps"]
    )
    assert difference(pixels(same), pixels(png)) <= 1 < difference(pixels(other), pixels(png))
    assert Path(re.search("Grid: (.*)", errors)[1]).exists()


def test_from_finds_the_inputs_that_a_server_stored_and_tells_of_others(engines, cli, tmp_path):
    engine = engines(settings={"demo": True}, store=Store.open(tmp_path / "data"))
    scene, mask = EXAMPLES / "scene.png", EXAMPLES / "scene-mask.png"
    request = jobs.inpaint(model="demo-inpaint", image=scene, mask=mask, outpaint=(8, 0, 0, 0))
    [expected], [png] = pictures(engine.submit(request)), (tmp_path / "data").glob("*.png")
    flags = "generate", "inpaint", *DEMO, "--out", tmp_path / "out", "--from"
    assert difference(pixels(Path(cli(*flags, png)[1].strip())), expected) <= 1
    wider = cli(*flags, png, "--outpaint-top", 16)[1].strip()
    assert read_record(Path(wider))["outpaint"] == [8, 16, 0, 0]
    code, _, errors = cli(*flags, shutil.copy(png, tmp_path), "--image", mask)
    assert (code, "Give it with --mask" in errors) == (2, True)
    assert "'scene-mask.png' is not the file that" in errors


@pytest.mark.posix
def test_a_terminal_gets_a_bar_in_place_of_a_line_for_each_step(cli, tmp_path):
    import termios

    def read_to_the_end():
        shown = b""
        while b"Done in" not in shown:
            shown += os.read(ours, 4096)
        return shown

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    flags = *DEMO, "--count", "2", "--steps", "6", "--out", tmp_path
    with ThreadPoolExecutor(1) as pool, os.fdopen(theirs, "w") as terminal:
        reading = pool.submit(read_to_the_end)
        with contextlib.redirect_stderr(terminal):
            _, out, _ = cli("generate", "flux", *flags)
    shown = reading.result()
    os.close(ours)
    assert sorted(out.split()) == sorted(map(str, tmp_path.iterdir()))
    assert re.search(rb"\r100%\|[^\r]*2 of 2 made", shown)
    assert b"of 6" in shown
    assert not re.search(rb"Step \d of 6\r?\n", shown)
