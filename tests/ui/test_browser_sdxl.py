"""Drawing with SDXL, in the page and through the API."""

import shutil
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect

from shardstudio.imaging.metadata.png_record import read_record
from tests import tiny
from tests.jobs import difference, pixels
from tests.pipelines.cases import CASES
from tests.ui.driving import choose, field, generate, press, reload, slide, start_flux, upload
from tests.ui.serving import Server


@pytest.fixture(scope="module")
def studio(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdxl")
    for name in ("sdxl", "sdxl-modes", "klein", "fill"):
        shutil.copytree(models / name, folder / "models" / name)
    with Server(folder, "--models-dir", folder / "models", CUDA_VISIBLE_DEVICES="") as server:
        yield server


def tab(page, name):
    return page.get_by_role("tab", name=name, exact=True)


def fold(page, name):
    return page.get_by_role("button", name=name).locator("visible=true")


def test_the_draw_tab_follows_its_model(page, studio, tmp_path):
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(tab(page, "Draw: Flux ControlNet")).to_be_visible()
    expect(tab(page, "Inpaint: SDXL")).to_be_visible()
    expect(fold(page, "Negative prompt and sampler")).to_have_count(0)

    choose(page, "Model", "sdxl")
    expect(tab(page, "Draw: SDXL")).to_be_visible()
    expect(field(page, "number input for Guidance")).to_have_value("5")
    press(page, "Control")
    expect(field(page, "ControlNet")).to_have_value("sdxl-modes")
    field(page, "Mode").click()
    expect(page.get_by_role("option", name="2 soft-edge")).to_be_visible()
    page.keyboard.press("Escape")
    press(page, "Negative prompt and sampler")
    field(page, "Negative prompt").fill("dog")
    choose(page, "Sampler", "lcm")
    slide(page, "Clip skip", 3)
    slide(page, "Steps", 2)
    start_flux(page, "cat")
    (made,) = generate(page, studio, "flux")
    record = read_record(made)
    (control,) = record["controls"]
    assert (record["negative_prompt"], record["sampler"], record["clip_skip"]) == ("dog", "lcm", 3)
    assert (control["controlnet"], control["mode"], control["scale"]) == ("sdxl-modes", 3, 1)

    slide(page, "Control scale", 0.5)
    reload(page)
    expect(tab(page, "Draw: SDXL")).to_be_visible()
    expect(field(page, "number input for Control scale")).to_have_value("0.5")

    choose(page, "Model", "klein")
    expect(tab(page, "Draw: FLUX.2 klein")).to_be_visible()
    expect(page.locator("#flux-image")).to_be_hidden()
    choose(page, "Model", "Demo Flux")
    expect(field(page, "number input for Control scale")).to_have_value("0.8")
    (flux,) = generate(page, studio, "flux")
    record = read_record(flux)
    assert (record["controls"][0]["controlnet"], record["sampler"]) == (
        "demo-controlnet",
        "default",
    )

    upload(page, "top", made)
    expect(tab(page, "Draw: SDXL")).to_be_visible()
    (again,) = generate(page, studio, "flux")
    assert difference(pixels(again), pixels(made)) == 0

    info = PngImagePlugin.PngInfo()
    settings = "Steps: 3, Sampler: Euler a, CFG scale: 2, Seed: 5, Size: 32x32, Model: sdxl"
    info.add_text("parameters", f"a cat\nNegative prompt: blue\n{settings}, Clip skip: 2")
    Image.new("RGB", (8, 8)).save(tmp_path / "forge.png", pnginfo=info)
    upload(page, "top", tmp_path / "forge.png")
    expect(field(page, "Prompt")).to_have_value("a cat")
    record = read_record(*generate(page, studio, "flux"))
    assert (record["model"], record["sampler"], record["controls"]) == ("sdxl", "euler-a", [])
    start_flux(page, "dog")
    assert read_record(*generate(page, studio, "flux"))["controls"][0]["controlnet"] == "sdxl-modes"

    press(page, "Inpaint: SDXL", "tab")
    choose(page, "Model", "fill")
    expect(tab(page, "Inpaint: Flux")).to_be_visible()


@pytest.mark.slow
def test_the_api_draws_and_plans_with_sdxl(studio, tmp_path):
    client, case = Client(studio.address, verbose=False), CASES["sdxl-img2img-union"]
    tiny.picture().save(tmp_path / "start.png")
    tiny.picture(seed=1).save(tmp_path / "map.png")
    (made,), _ = client.predict(
        api_name="/sdxl",
        model="sdxl",
        prompt="a cat",
        init_image=handle_file(tmp_path / "start.png"),
        image=handle_file(tmp_path / "map.png"),
        controlnet="sdxl-modes",
        preprocess="none",
        control_mode=1,
        control_scale=0.8,
        steps=4,
        guidance=3.5,
        seed=0,
    )
    assert difference(pixels(Path(made)), case.stock()) <= 1
    plan = client.predict(
        api_name="/plan", pipeline="sdxl", controlnet="sdxl-union", assume_gpus="2x3090"
    )
    assert plan["strategy"] == "guidance"
    with pytest.raises(Exception, match="text encoders allow 3"):
        client.predict(api_name="/sdxl", model="sdxl", clip_skip=5)
