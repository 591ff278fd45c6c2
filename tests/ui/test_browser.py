"""People's daily jobs, in Chromium, on two virtual GPUs."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect

from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import ASSETS
from tests.checkpoints import hollow
from tests.imaging.metadata.test_metadata import STORED
from tests.jobs import difference, pixels, wait_until
from tests.ui.driving import (
    SHAPES,
    assert_alike,
    changed,
    choose,
    drag,
    field,
    generate,
    hand_over,
    open_picture,
    picture,
    press,
    reload,
    shown_mask,
    slide,
    start_flux,
    upload,
)
from tests.ui.serving import Server
from training.scoring import colour_in


def test_a_first_prompt_needs_no_picture_and_pictures_can_come_and_go(page, studio, tmp_path):
    strength, control_map = field(page, "number input for Strength"), page.locator("#flux-maps img")
    press(page, "Unload the models")
    field(page, "Prompt").fill("red shapes on white")
    (from_text,) = generate(page, studio, "flux")
    assert (read_record(from_text)["controls"], read_record(from_text)["strength"]) == ([], None)
    expect(page.locator("#panel .map")).to_contain_text("Transformer")
    expect(page.locator("#panel")).not_to_contain_text("ControlNet")
    expect(strength).to_be_hidden()

    upload(page, "flux-init", SHAPES)
    strength.fill("0.1")
    (redrawn,) = generate(page, studio, "flux")
    assert read_record(redrawn)["strength"] == 0.1
    assert np.abs(pixels(redrawn) - pixels(SHAPES)).mean() < 10
    upload(page, "flux-image", SHAPES)
    expect(control_map).to_be_visible()
    expect(page.locator("#panel")).to_contain_text("ControlNet")

    upload(page, "top", from_text)  # restoring takes away the pictures that it did without
    expect(control_map).to_be_hidden()
    expect(strength).to_be_hidden()
    (tmp_path / "notes.png").write_text("not a picture")
    upload(page, "flux-init", tmp_path / "notes.png")
    expect(page.locator("#flux-init")).to_contain_text("'notes.png' is not a picture")
    expect(page.locator("#flux-init img")).to_have_count(0)
    (again,) = generate(page, studio, "flux")
    assert difference(pixels(again), pixels(from_text)) == 0

    notice = page.locator("#flux-pictures-notice")
    upload(page, "top", redrawn)
    expect(page.locator("#flux-init img")).to_be_visible()
    elsewhere = read_record(redrawn) | {"inputs": {"init_image": "0" * 32}}
    upload(page, "top", write_png(Image.open(redrawn), tmp_path / "elsewhere.png", elsewhere))
    expect(notice).to_contain_text("were used with an init image")
    upload(page, "flux-init", SHAPES)
    expect(notice).to_be_hidden()
    press(page, "Second control")
    upload(page, "flux-image-2", SHAPES)
    expect(field(page, "Use a second control")).to_be_checked()
    expect(notice).to_contain_text("uses its own picture")
    press(page, "Remove: Its picture")
    expect(field(page, "Use a second control")).not_to_be_checked()


def test_edit_a_picture_then_its_result_and_find_it_in_history(page, studio):
    circle, triangle = (pixels(SHAPES)[..., channel] < 100 for channel in (0, 2))
    press(page, "Edit", "tab")
    press(page, "Generate")
    expect(page.locator("#edit-status")).to_contain_text("The picture is missing")
    generate(page, studio, "edit", button="Try: make the circle red")
    shown = page.locator("#edit-image img")
    before = shown.get_attribute("src")
    press(page, "Compare")
    expect(page.get_by_alt_text("Before", exact=True)).to_have_attribute("src", before)
    press(page, "Edit this")
    expect(shown).not_to_have_attribute("src", before)
    field(page, "Instruction").fill("make the triangle green")
    (made,) = generate(page, studio, "edit")
    assert [colour_in(Image.open(made), part) for part in (circle, triangle)] == ["red", "green"]

    reload(page)
    (again,) = generate(page, studio, "edit")
    assert read_record(again)["inputs"] == read_record(made)["inputs"]
    field(page, "Instruction").fill("")
    press(page, "History", "tab")
    page.locator("#history .thumbnail-item").first.click()
    page.locator("#history-to-edit").click()
    expect(shown).to_have_attribute("alt", re.compile(again.name))
    upload(page, "top", made)
    expect(field(page, "Instruction")).to_have_value("make the triangle green")
    expect(shown).not_to_have_attribute("alt", re.compile(again.name))  # but the one it came from
    hand_over(page, "#edit-result .surface", "drop", SHAPES)
    expect(shown).to_have_attribute("alt", re.compile("shapes.png"))
    upload(page, "edit-image-3", SHAPES)
    expect(page.locator("#edit-image-3 img")).to_be_visible()
    generate(page, studio, "edit")
    expect(page.locator("#edit-status")).to_contain_text("the 2 side by side")
    upload(page, "top", STORED / "edit-v1.png")  # which was made from one picture
    expect(page.locator("#edit-image-3 img")).to_have_count(0)
    expect(shown).to_be_visible()


def test_inpainting_with_flux_takes_its_advice_and_hides_what_is_for_sdxl(page, studio):
    press(page, "Inpaint: SDXL", "tab")
    press(page, "Negative prompt and sampler")
    field(page, "Negative prompt").fill("blue")
    choose(page, "Model", "Demo Flux")
    expect(field(page, "number input for Guidance")).to_have_value("3.5")
    expect(field(page, "Negative prompt")).to_be_hidden()
    expect(field(page, "Sampler")).to_be_hidden()
    slide(page, "Steps", 2)
    field(page, "Model").click()  # a look at the list is not a choice
    field(page, "Prompt").click()
    (made,) = generate(page, studio, "inpaint", button="Try: yellow")
    assert (read_record(made)["model"], read_record(made)["steps"]) == ("demo-flux", 2)
    expect(field(page, "number input for Steps")).to_have_value("2")
    expect(page.locator("#inpaint-status .notice")).to_have_count(0)
    choose(page, "Model", "Demo inpainting")
    expect(field(page, "Negative prompt")).to_have_value("blue")
    expect(field(page, "number input for Guidance")).to_have_value("1.5")


@pytest.mark.main_job
def test_steer_flux_with_my_own_picture_watch_the_panel_and_repaint_a_photo(page, studio, tmp_path):
    expect(page.locator("#banner")).to_contain_text("No GPU was found. Running on 2 virtual GPUs")
    press(page, "Unload the models")
    expect(page.locator("#panel .gpu[data-used='0']")).to_have_count(2)
    forecast = page.locator("#panel .forecast-text").last.inner_text()
    choose(page, "Size", "128x128")
    expect(page.locator("#panel .forecast-text").last).not_to_have_text(forecast)
    choose(page, "Size", "Automatic")

    start_flux(page, "green shapes on a white background")
    press(page, "Second control")
    field(page, "Use a second control").check()
    expect(page.locator("#flux-maps img")).to_have_count(2)
    page.get_by_label("number input for Control scale").last.fill("0.1")
    (made,) = generate(page, studio, "flux")
    assert [control["scale"] for control in read_record(made)["controls"]] == [0.8, 0.1]
    assert colour_in(Image.open(made), pixels(SHAPES).std(axis=2) > 30) == "green"
    expect(page.locator("#flux-result img").first).to_be_visible()
    expect(page.locator("#panel .gpu[data-used='0']")).to_have_count(0)
    for gpu in (0, 1):
        expect(
            page.locator(f"#panel .map [title*='transformer_blocks'].on-{gpu}").first
        ).to_be_visible()
    expect(page.locator("#panel .cut")).to_contain_text("kB")
    press(page, "Unload the models")
    expect(page.locator("#panel .gpu[data-used='0']")).to_have_count(2)

    press(page, "Inpaint: SDXL", "tab")
    open_picture(page, photo := picture(tmp_path, "blue"))
    page.keyboard.press("r")
    drag(page, (60, 40), (160, 120))
    mask = shown_mask(page) > 0
    field(page, "Prompt").fill("red")
    (made,) = generate(page, studio, "inpaint")
    assert_alike(mask, changed(made, photo))
    assert colour_in(Image.open(made), mask) == "red"


def test_the_forecast_and_the_preview_follow_a_controls_map_and_mode(page):
    start_flux(page, "green")
    press(page, "Control")
    choose(page, "ControlNet", "my-union")
    choose(page, "Control map", "Ready-made map")
    for place in ("#flux-maps", "#panel"):
        expect(page.locator(place)).to_contain_text("The control mode is missing")
    choose(page, "Mode", "4 pose")
    expect(page.locator("#flux-maps img")).to_have_count(1)
    expect(page.locator("#panel")).not_to_contain_text("The control mode is missing")
    choose(page, "Control map", "Depth")
    expect(page.locator("#flux-workspace")).to_contain_text("Not on this disk yet: Depth Anything")


def test_the_forecast_is_for_the_tab_that_a_restored_png_opens(page):
    press(page, "Unload the models")
    panel = page.locator("#panel")
    for name, has_unet in (("flux", False), ("inpaint", True), ("edit", False)):
        upload(page, "top", STORED / f"{name}-v1.png")
        expect(page.locator(f"#{name}-generate")).to_be_visible()
        expect(panel).to_contain_text("UNet" if has_unet else "Transformer")
        page.wait_for_timeout(2000)  # for the other tabs' answers, which must not replace it
        assert ("UNet" in panel.inner_text()) == has_unet
    press(page, "Inpaint: SDXL", "tab")
    expect(panel).to_contain_text("UNet")


def test_examples_work_in_one_click(page, studio):
    (made,) = generate(page, studio, "flux", button="Try: yellow shapes on a blue background")
    assert read_record(made)["prompt"] == "yellow shapes on a blue background"
    press(page, "Inpaint: SDXL", "tab")
    (made,) = generate(page, studio, "inpaint", button="Try: a red circle")
    mask = np.asarray(Image.open(ASSETS / "examples/scene-mask.png").convert("1"))
    assert colour_in(Image.open(made), mask) == "red"
    field(page, "Prompt").fill("purple")  # the example's mask stays on the canvas
    (made,) = generate(page, studio, "inpaint")
    assert colour_in(Image.open(made), mask) == "purple"
    press(page, "Inpaint this")  # and goes with its picture
    expect(page.locator(".canvas .photo img")).to_have_attribute("alt", made.name)
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("The mask is missing")


def test_use_the_files_i_own(page, studio):
    start_flux(page, "red shapes on white")
    field(page, "Seed").fill("1")
    choose(page, "Model", "my-flux")
    expect(field(page, "number input for Steps")).to_have_value("28")  # as for FLUX.1-dev
    slide(page, "Steps", 2)
    choose(page, "Add a LoRA", "style.safetensors")
    expect(field(page, "Add a LoRA")).to_have_value("")
    (full,) = generate(page, studio, "flux")
    workers = studio.descendants()
    field(page, "Weight of style.safetensors").fill("0")
    (none,) = generate(page, studio, "flux")
    assert (read_record(full)["model"], read_record(none)["loras"][0]["weight"]) == ("my-flux", 0)
    assert difference(pixels(full), pixels(none)) > 5
    assert studio.descendants() == workers

    press(page, "Remove style.safetensors")
    choose(page, "Model", "my-klein")
    expect(page.locator("#flux-text-only")).to_contain_text("draws from text alone")
    expect(page.locator("#flux-image")).to_be_hidden()
    expect(page.locator("#flux-pictures-notice")).to_contain_text("Your picture is not used")
    expect(field(page, "number input for Steps")).to_have_value("4")
    (made,) = generate(page, studio, "flux")  # the control picture would have been refused
    assert read_record(made)["model"] == "my-klein"
    choose(page, "Model", "Demo Flux")
    expect(page.locator("#flux-image img")).to_be_visible()
    expect(page.locator("#flux-maps img")).to_be_visible()


def test_make_many_and_find_them_again(page, studio, tmp_path):
    hostile = "<img src=x onerror=document.title='run'> pink"
    (tmp_path / "list.txt").write_text(f"red\r\n\r\n{hostile}\r\n", encoding="utf-16")
    (tmp_path / "old.txt").write_text("un café très <b>chaud</b> à Genève", encoding="cp1252")
    start_flux(page, "")
    press(page, "Batch")
    for name, notice in (("old.txt", "which is a guess.*<b>chaud"), ("list.txt", "^$")):
        with page.expect_file_chooser() as chooser:
            press(page, "Open a list of prompts")
        with page.expect_response(re.compile(r"/upload\b")) as uploaded:
            chooser.value.set_files(tmp_path / name)
        expect(page.locator("#flux-list-notice")).to_have_text(
            re.compile(notice), use_inner_text=True
        )
        assert not Path(uploaded.value.json()[0]).exists()
    expect(field(page, "Prompt")).to_have_value(f"red\n{hostile}")
    slide(page, "Count", 2)
    slide(page, "Steps", 1)
    made = generate(page, studio, "flux", count=4)
    assert sorted(read_record(path)["prompt"] for path in made) == [hostile] * 2 + ["red"] * 2

    reload(page)
    press(page, "History", "tab")
    page.locator("#history .thumbnail-item").first.click()
    expect(page.locator("#history-details")).to_contain_text(hostile)
    press(page, "Restore its settings")
    expect(field(page, "Prompt")).to_have_value(hostile)
    assert page.title() == "Shard Studio"

    hand_over(page, "#brand", "drop", STORED / "inpaint-v1.png")
    expect(page.locator("#inpaint-generate")).to_be_visible()
    press(page, "Negative prompt and sampler")
    expect(field(page, "Negative prompt")).to_have_value("blue")
    expect(field(page, "Sampler")).to_have_value("ddim")

    upload(page, "top", STORED / "flux-v1.png")
    expect(field(page, "Prompt")).to_have_value("a green star on black")
    upload(page, "flux-image", SHAPES)
    expect(page.locator("#flux-maps img")).to_have_count(2)
    (made,) = generate(page, studio, "flux")
    stored, restored = read_record(STORED / "flux-v1.png"), read_record(made)
    del stored["run"]
    assert {key: restored[key] for key in stored} == stored


def test_cancel_stops_a_job_but_closing_the_owners_tab_does_not(page, studio):
    start_flux(page, "red")
    # The page asks for news every 0.4 s, so a short job can end before it is seen to run.
    slide(page, "Steps", 150)
    choose(page, "Size", "128x128")
    before = len(studio.pictures())
    press(page, "Generate")
    expect(page.get_by_alt_text("Live preview")).to_be_visible()
    press(page, "Cancel")
    expect(page.locator("#flux-status")).to_have_text("Cancelled.")
    assert len(studio.pictures()) == before
    slide(page, "Steps", 100)
    press(page, "Generate")
    expect(page.locator("#flux-status")).to_contain_text("of 100")
    page.close()
    wait_until(lambda: len(studio.pictures()) == before + 1)


def test_cards_that_torch_cannot_use_are_named_with_the_install_command(browser, tmp_path):
    script = (
        "import sys, pynvml; from tests.nvml import stand_ins\n"
        "from shardstudio.cli.main import main\n"
        "vars(pynvml).update(stand_ins(cards=[('RTX <3090>', (8, 6))]))\n"
        "sys.exit(main([]))"
    )
    server = Server(tmp_path, launcher=("-c", script), CUDA_VISIBLE_DEVICES="99")
    with server, browser.new_page() as page:
        page.goto(server.address)
        fault = page.locator("#banner").get_by_role("alert")
        expect(fault).to_contain_text("Your GPUs are not in use. This machine has NVIDIA GPUs")
        expect(fault).to_contain_text("(RTX <3090>)")
        expect(fault.locator("code")).to_contain_text("pip install torch==2.13.0+cu126 --index-url")
        expect(page.locator("#banner")).not_to_contain_text("No GPU was found")


def test_a_first_start_without_a_token_says_so_at_once_and_then_is_sent_nothing(browser, tmp_path):
    script = (
        "import sys; from shardstudio.engine.fleet import hosts\n"
        "from shardstudio.planning import named_host\n"
        "hosts.detect = lambda settings, **_: (settings, named_host('2x3090'))\n"
        "from shardstudio.cli.main import main; sys.exit(main([]))"
    )
    server = Server(tmp_path, launcher=("-c", script), HF_HUB_OFFLINE="1")
    with server, browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.goto(server.address)
        notice = page.locator("#flux-download")
        expect(notice).to_contain_text("Not on this disk yet: FLUX.1-dev (33.7 GB)")
        expect(notice).to_contain_text("FLUX.1-dev is gated, and there is no token")
        expect(page.locator("#panel .verdict.failed")).to_contain_text("cannot be downloaded")
        expect(notice.get_by_role("button")).to_be_in_viewport(ratio=1)
        assert_idle(page)
        notice.get_by_role("button", name="needs no token").click()
        expect(field(page, "Model")).to_have_value("FLUX.1-dev, GGUF Q8_0")
        expect(notice).not_to_contain_text("gated")
        expect(notice).to_contain_text("HF_HUB_OFFLINE is set")
        press(page, "Generate")
        expect(page.locator("#flux-status")).to_contain_text("HF_HUB_OFFLINE is set")


def assert_idle(page):
    """On a new server, as a job changes the memory charts for a minute."""
    page.wait_for_function("document.getAnimations().every(a => a.playState !== 'running')")
    events = []
    page.on("request", lambda request: "/gradio_api/" in request.url and events.append(request))
    for _ in range(2):
        with page.expect_response(lambda r: "/studio/live" in r.url and not r.json()["parts"]):
            pass
        events.clear()
    with page.expect_response(re.compile("/studio/live")) as answer:
        pass
    assert (answer.value.json()["parts"], events) == ([], [])


def options_of(page, label, expected):
    field(page, label).click()
    expect(page.get_by_role("option")).to_have_text([re.compile(name) for name in expected])
    page.keyboard.press("Escape")
    page.locator("#brand").click()


def test_new_files_are_found_and_each_list_suits_the_model(page, studio):
    folder = studio.data.parent / "models/new"
    sdxl = {"lora_unet_input_blocks_4_1_proj_in.lora_down.weight": (1, 4)}
    hollow.write(
        folder / "xl.sft", sdxl | {"lora_unet_input_blocks_4_1_proj_in.lora_up.weight": (4, 1)}
    )
    hollow.write(folder / "<b>old.safetensors", {"input_blocks.0.0.weight": (1,)})
    listing = page.locator("#models-listing")
    try:
        press(page, "Models", "tab")
        expect(listing).to_contain_text("2 models, 1 ControlNet, 1 LoRA, 1 upscaler.")
        press(page, "Refresh the list")
        expect(listing).to_contain_text("<b>old.safetensors is a Stable Diffusion 1.5")
        press(page, "Draw: Flux ControlNet", "tab")
        options_of(page, "Add a LoRA", ["style.safetensors"])
        press(page, "Inpaint: SDXL", "tab")
        options_of(page, "Add a LoRA", ["new/xl.sft"])
        choose(page, "Model", "Demo Flux")
        fold = page.locator("#inpaint-workspace").get_by_text("Negative prompt and sampler")
        expect(fold).to_be_hidden()
        expect(field(page, "Model")).to_have_value("Demo Flux")
        wait_until(lambda: "transformer" in page.locator("#panel").inner_html())
        options_of(page, "Add a LoRA", ["style.safetensors"])
    finally:
        shutil.rmtree(folder)
        press(page, "Models", "tab")
        press(page, "Refresh the list")
    expect(listing).not_to_contain_text("Cannot be used")


def test_tags_count_in_the_forecast_and_five_loras_are_restored(page, studio):
    models, prompt = studio.data.parent / "models", field(page, "Prompt")
    (folder := models / "many").mkdir()
    for name in "abcde":
        shutil.copy(models / "style.safetensors", folder / f"{name}.sft")
    try:
        press(page, "Models", "tab")
        press(page, "Refresh the list")
        expect(page.locator("#models-listing")).to_contain_text("6 LoRAs")
        press(page, "Draw: Flux ControlNet", "tab")
        prompt.fill("red <lora:a:much>")
        prompt.blur()
        expect(page.locator("#panel")).to_contain_text("'much' is not a number")
        prompt.fill("red" + "".join(f" <lora:{name}:0.1>" for name in "abcde"))
        (made,) = generate(page, studio, "flux")
        expect(page.locator("#panel")).not_to_contain_text("not a number")
        upload(page, "top", made)
        expect(prompt).to_have_value("red")
        expect(page.locator("#flux-loras .lora-row")).to_have_count(5)
        (again,) = generate(page, studio, "flux")
        assert read_record(again)["loras"] == read_record(made)["loras"]
        assert difference(pixels(again), pixels(made)) == 0
    finally:
        shutil.rmtree(folder)
        press(page, "Models", "tab")
        press(page, "Refresh the list")
    expect(page.locator("#models-listing")).to_contain_text("1 LoRA, 1 upscaler.")


def test_another_tools_png_is_restored_with_notes_and_then_our_own(page, studio, tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text(
        "parameters",
        "a (red:1.2) circle <lora:<i>gone:1> <lora:lost:0.5>\nNegative prompt: blue\nSteps: 3, "
        "Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 2, Seed: 5, Size: 64x64, "
        "Clip skip: 2",
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "forge.png", pnginfo=info)
    restore = page.locator("#top input[type=file]")
    restore.set_input_files(tmp_path / "forge.png")
    expect(page.locator("#restored")).to_contain_text("The LoRA 'lost' is not here")
    expect(field(page, "Prompt")).to_have_value(re.compile(r"^a \(red:1.2\) circle"))
    (made,) = generate(page, studio, "inpaint", button="Try: a red circle")
    record = read_record(made)
    assert (record["sampler"], record["seed"], record["emphasis"]) == ("dpm++-2m-karras", 5, True)
    restore.set_input_files(made)
    expect(page.locator("#restored")).to_be_hidden()
