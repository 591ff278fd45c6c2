"""Krea 2, Qwen-Image and Z-Image, in the page and through the API."""

import shutil
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from playwright.sync_api import expect

from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.imaging.metadata.png_record import read_record
from tests.imaging.metadata.foreign import png
from tests.jobs import difference, pixels
from tests.ui.driving import (
    SHAPES,
    choose,
    field,
    generate,
    press,
    reload,
    slide,
    start_flux,
    upload,
)
from tests.ui.serving import Server
from tests.ui.test_browser_sdxl import fold, tab


@pytest.fixture(scope="module")
def studio(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    for name in ("krea-raw", "qwen21", "qwen", "z-image-slow", "z-net"):
        shutil.copytree(models / name, folder / "models" / name)
    with Server(folder, "--models-dir", folder / "models", CUDA_VISIBLE_DEVICES="") as server:
        yield server


def take(page, model, like):
    """And makes its job small, once the values of that catalog model are there."""
    choose(page, "Model", model)
    expect(field(page, "number input for Steps")).to_have_value(str(CATALOG[like].steps))
    field(page, "Size").fill("64x64")
    slide(page, "Steps", 2)


def test_the_form_has_only_what_the_model_takes(page, studio, tmp_path):
    page.set_viewport_size({"width": 1280, "height": 800})
    terms = page.locator("#flux-terms")
    start_flux(page, "cat")
    upload(page, "flux-init", SHAPES)
    press(page, "Control")
    slide(page, "Control start", 0.5)
    press(page, "Second control")
    page.get_by_label("Use a second control").check()

    take(page, "z-image-slow", "z-image-base")
    expect(tab(page, "Draw: Z-Image")).to_be_visible()
    expect(field(page, "ControlNet")).to_have_value("z-net")
    expect(page.get_by_text("cannot use both pictures")).to_be_visible()
    for label in ("number input for Control start", "Mode", "Sampler"):
        expect(field(page, label)).to_have_count(0)
    expect(fold(page, "Second control")).to_have_count(0)
    press(page, "Remove: Init image")
    expect(page.locator("#flux-init")).to_be_hidden()
    expect(page.get_by_text("so the second is not used")).to_be_visible()
    press(page, "Negative prompt")
    field(page, "Negative prompt").fill("dog")
    (made,) = generate(page, studio, "flux")
    record = read_record(made)
    assert (record["negative_prompt"], record["guidance"]) == (
        "dog",
        CATALOG["z-image-base"].guidance,
    )
    assert [(c["controlnet"], c["start"], c["end"]) for c in record["controls"]] == [
        ("z-net", 0, 1)
    ]
    expect(terms).to_be_hidden()

    take(page, "krea-raw", "krea-2-raw")
    expect(terms).to_contain_text("content filter")
    expect(page.get_by_text("This model draws from text alone.")).to_be_visible()
    expect(page.locator("#flux-text-only")).to_be_hidden()  # which points to the Edit tab
    reload(page)
    expect(terms).to_contain_text("content filter")

    upload(page, "top", made)
    expect(tab(page, "Draw: Z-Image")).to_be_visible()
    expect(terms).to_be_hidden()
    assert difference(pixels(*generate(page, studio, "flux")), pixels(made)) == 0

    text = "a fox\nSeed: 1, Model: krea-raw, Size: 64x64"  # with no steps, so it gets the model's
    upload(page, "top", png(tmp_path / "forge.png", parameters=text))
    expect(field(page, "number input for Steps")).to_have_value(str(CATALOG["krea-2-raw"].steps))


def test_a_transparent_result_is_sent_on_and_edited(page, studio):
    page.set_viewport_size({"width": 1280, "height": 800})
    field(page, "Prompt").fill("cat")
    take(page, "qwen21", "qwen-image-2.1")
    expect(page.locator("#flux-terms")).to_contain_text("non-commercial")
    (drawn,) = generate(page, studio, "flux")
    press(page, "Edit this")
    expect(page.locator("#edit-image img")).to_be_visible()
    expect(fold(page, "Negative prompt")).to_have_count(0)
    take(page, "qwen21", "qwen-image-2.1")
    expect(page.locator("#edit-terms")).to_contain_text("non-commercial")
    field(page, "Instruction").fill("red")
    slide(page, "Guidance", 2)
    press(page, "Negative prompt")
    field(page, "Negative prompt").fill("dog")
    (edited,) = generate(page, studio, "edit")
    record = read_record(edited)
    assert pixels(drawn)[..., 3].min() < 128

    (same,), _ = Client(studio.address, verbose=False).predict(
        **{name: record[name] for name in ("model", "prompt", "steps", "guidance", "seed")},
        **{"image": handle_file(drawn), "size": "64x64", "negative_prompt": "dog"},
        api_name="/edit",
    )
    assert pixels(edited).shape == (64, 64, 4)
    assert difference(pixels(Path(same)), pixels(edited)) == 0

    press(page, "Inpaint: SDXL", "tab")
    choose(page, "Model", "qwen")
    expect(tab(page, "Inpaint: Qwen-Image")).to_be_visible()
    page.set_viewport_size({"width": 1280, "height": 801})  # at which Gradio measures the tabs
    expect(tab(page, "Hardware")).to_be_in_viewport(ratio=1)
