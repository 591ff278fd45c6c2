"""People's daily jobs, in Chromium, on two virtual GPUs."""

import re

import numpy as np
import pytest
from PIL import Image, ImageCms
from playwright.sync_api import expect

from app.imaging.metadata import read_record
from app.settings import ASSETS
from tests.components.serving import Server
from tests.imaging.test_metadata import STORED
from tests.jobs import difference, pixels, wait_until
from training.scoring import colour_in

pytestmark = pytest.mark.xdist_group("browser")  # so that they share one server
SHAPES = ASSETS / "examples/shapes.png"


def field(page, label):
    return page.get_by_label(label, exact=True).locator("visible=true").first


def slide(page, label, value):
    field(page, f"number input for {label}").fill(str(value))


def press(page, name, role="button"):
    page.get_by_role(role, name=re.compile(rf"^{re.escape(name)}\W*$")).locator(
        "visible=true"
    ).first.click()


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()


def start_flux(page, prompt):
    page.locator("#flux-image input[type=file]").set_input_files(SHAPES)
    field(page, "Prompt").fill(prompt)
    expect(page.locator("#flux-maps img")).to_have_count(1)


def generate(page, studio, kind, count=1, button="Generate"):
    before = len(studio.pictures())
    press(page, button)
    status = page.locator(f"#{kind}-status")
    wait_until(
        lambda: len(studio.pictures()) == before + count or status.locator(".failed").count(), 90
    )
    expect(status).to_contain_text("Done in", timeout=15_000)
    return studio.pictures()[before:]


def uploads_over_three_ticks(page):
    """A page that is left alone must not send its pictures again and again."""
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    for _ in range(3):
        with page.expect_response(re.compile("queue/join")):
            pass
    return [address for address in addresses if "/upload" in address]


def test_steer_flux_with_my_own_picture_and_watch_the_panel(page, studio):
    expect(page.locator("#banner")).to_contain_text("No GPU was found. Running on 2 virtual GPUs")
    press(page, "Unload the models")
    expect(page.locator("#panel .gpu[data-used='0']")).to_have_count(2)
    forecast = page.locator("#panel .forecast-text").last.inner_text()
    press(page, "Size and sampling")
    choose(page, "Size", "128x128")
    expect(page.locator("#panel .forecast-text").last).not_to_have_text(forecast)
    choose(page, "Size", "Follow the picture")

    start_flux(page, "green shapes on a white background")
    press(page, "Second control")
    field(page, "Use a second control").check()
    expect(page.locator("#flux-maps img")).to_have_count(2)
    slide(page, "Scale", 0.1)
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


def test_fix_part_of_a_phone_photo_by_painting(page, studio, tmp_path):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6000, 4000), (40, 90, 220)).save(
        tmp_path / "photo.jpg", exif=exif, icc_profile=profile
    )
    press(page, "SDXL inpainting", "tab")
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("image is missing")
    with page.expect_response(re.compile(r"file=.*\.png")):
        page.locator("#inpaint-image input[type=file]").set_input_files(tmp_path / "photo.jpg")
    page.wait_for_timeout(2000)  # the editor gives no sign that it has drawn the picture
    page.locator("#inpaint-editor").get_by_label("Brush", exact=True).click()
    box = page.locator("#inpaint-editor canvas").first.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x - 20, y)
    page.mouse.down()
    page.mouse.move(x + 20, y, steps=4)
    page.mouse.up()
    assert uploads_over_three_ticks(page) == []
    field(page, "Prompt").fill("yellow")
    expect(page.locator("#inpaint-status .failed")).to_be_visible()
    before = len(studio.pictures())
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("Done in")
    with Image.open(studio.pictures()[before]) as made:
        assert (made.size, made.info["icc_profile"]) == ((4000, 6000), profile)
        values = np.asarray(made)
    changed = (values != values[0, 0]).any(axis=2)
    assert 0 < changed.mean() < 0.05
    assert colour_in(values, changed) == "yellow"
    expect(page.locator("#inpaint-compare img")).to_have_count(2)
    expect(page.locator("#panel .map").last).to_contain_text("UNet")
    page.locator("#inpaint-to-flux").click()
    expect(page.locator("#flux-image img")).to_be_visible()
    assert uploads_over_three_ticks(page) == []


def test_examples_work_in_one_click(page, studio):
    (made,) = generate(page, studio, "flux", button="Try: yellow shapes on a blue background")
    assert read_record(made)["prompt"] == "yellow shapes on a blue background"
    press(page, "SDXL inpainting", "tab")
    (made,) = generate(page, studio, "inpaint", button="Try: a red circle")
    mask = np.asarray(Image.open(ASSETS / "examples/scene-mask.png").convert("1"))
    assert colour_in(Image.open(made), mask) == "red"
    field(page, "Prompt").fill("purple")  # the example's mask stays in the editor
    (made,) = generate(page, studio, "inpaint")
    assert colour_in(Image.open(made), mask) == "purple"
    page.locator("#inpaint-to-inpaint").click()  # and goes with its picture
    page.wait_for_timeout(2000)
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("mask is missing")


def test_use_the_files_i_own(page, studio):
    start_flux(page, "red shapes on white")
    press(page, "Size and sampling")
    field(page, "Seed").fill("1")
    slide(page, "Steps", 2)
    press(page, "Model and LoRAs")
    choose(page, "Model", "my-flux")
    choose(page, "LoRA 1", "style.safetensors")
    (full,) = generate(page, studio, "flux")
    workers = studio.descendants()
    slide(page, "Weight 1", 0)
    (none,) = generate(page, studio, "flux")
    assert (read_record(full)["model"], read_record(none)["loras"][0]["weight"]) == ("my-flux", 0)
    assert difference(pixels(full), pixels(none)) > 5
    assert studio.descendants() == workers


def test_make_many_and_find_them_again(page, studio, tmp_path):
    hostile = "<img src=x onerror=document.title='run'> pink"
    (tmp_path / "list.txt").write_text(f"red\r\n\r\n{hostile}\r\n", encoding="utf-16")
    start_flux(page, "")
    press(page, "Batch")
    with page.expect_file_chooser() as chooser:
        press(page, "Open a list of prompts")
    chooser.value.set_files(tmp_path / "list.txt")
    expect(field(page, "Prompt")).to_have_value(f"red\n{hostile}")
    slide(page, "Count", 2)
    press(page, "Size and sampling")
    slide(page, "Steps", 1)
    made = generate(page, studio, "flux", count=4)
    assert sorted(read_record(path)["prompt"] for path in made) == [hostile] * 2 + ["red"] * 2

    page.reload()
    press(page, "History", "tab")
    page.locator("#history .thumbnail-item").first.click()
    expect(page.locator("#history-details")).to_contain_text(hostile)
    press(page, "Restore its settings")
    expect(field(page, "Prompt")).to_have_value(hostile)
    assert page.title() == "Shard Studio"

    script = """bytes => {
        const dropped = new DataTransfer();
        dropped.items.add(new File([new Uint8Array(bytes)], "a.png"));
        return dropped;
    }"""
    dropped = page.evaluate_handle(script, list((STORED / "inpaint-v1.png").read_bytes()))
    page.dispatch_event("#brand", "drop", {"dataTransfer": dropped})
    expect(page.locator("#inpaint-generate")).to_be_visible()
    press(page, "Size and sampling")
    expect(field(page, "Negative prompt")).to_have_value("blue")
    expect(field(page, "Sampler")).to_have_value("ddim")


def test_cancel_stops_a_job_but_closing_the_owners_tab_does_not(page, studio):
    start_flux(page, "red")
    press(page, "Size and sampling")
    slide(page, "Steps", 150)
    before = len(studio.pictures())
    press(page, "Generate")
    expect(page.get_by_alt_text("Live preview")).to_be_visible()
    press(page, "Cancel")
    expect(page.locator("#flux-status")).to_have_text("Cancelled.")
    assert len(studio.pictures()) == before
    slide(page, "Steps", 20)
    press(page, "Generate")
    expect(page.locator("#flux-status")).to_contain_text("of 20")
    page.close()
    wait_until(lambda: len(studio.pictures()) == before + 1)


def test_the_hardware_tab_plans_and_applies_and_nothing_overflows_a_phone(page, studio):
    press(page, "Hardware", "tab")
    expect(page.locator("#hardware-plan")).to_contain_text("The guidance strategy is for SDXL only")
    choose(page, "Plan for", "a10g-largex2")
    expect(page.locator("#hardware-plan")).to_contain_text("33.6 MB cross")
    for strategy in ("replicas", "stages"):
        page.locator("#hardware-strategy").get_by_text(strategy).click()
        press(page, "Apply")
        expect(page.locator("#panel .verdict")).to_contain_text(strategy)
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")


def test_cards_that_torch_cannot_use_are_named_with_the_install_command(browser, tmp_path):
    script = (
        "import sys, pynvml; from tests.nvml import stand_ins; from app.cli import main\n"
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
