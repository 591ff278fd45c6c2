"""Upscale, pose and downloads, in Chromium."""

import zipfile

import pytest
from PIL import Image
from playwright.sync_api import expect

from shardstudio.imaging.metadata.photo_details import read_details
from shardstudio.imaging.metadata.png_record import read_record
from tests import jobs, tiny
from tests.imaging import photos
from tests.ui.driving import choose, field, generate, press, reload, slide, upload

pytestmark = pytest.mark.usefixtures("narrow")


@pytest.fixture
def narrow(page):
    page.set_viewport_size({"width": 1280, "height": 720})


def size_of(path):
    with Image.open(path) as image:
        return image.size


def downloaded(page, button, folder):
    with page.expect_download() as coming:
        press(page, button)
    coming.value.save_as(path := folder / coming.value.suggested_filename)
    return path


def test_a_result_is_upscaled_with_its_model_and_then_another_picture(page, studio, tmp_path):
    choose(page, "Model", "my-flux")
    expect(field(page, "number input for Steps")).to_have_value("28")
    field(page, "Prompt").fill("pink shapes")
    slide(page, "Steps", 3)
    generate(page, studio, "flux")
    press(page, "Upscale")
    outcome = page.locator("#upscale-outcome")
    expect(outcome).to_have_text("It becomes 128x128, redrawn in 4 tiles.")
    expect(field(page, "Model")).to_have_value("my-flux")
    (first,) = generate(page, studio, "upscale")
    record = read_record(first)
    assert (record["prompt"], record["model"], record["steps"]) == ("pink shapes", "my-flux", 3)
    press(page, "Compare")
    expect(page.locator("#upscale-result .before img")).to_be_visible()

    upload(page, "upscale-image", photos.save(tmp_path / "wide.png", tiny.picture(2100, 40)))
    slide(page, "Scale", 4)
    expect(outcome).to_contain_text("over the limit of 8,192. Use a scale of 3.9 or less")
    press(page, "Generate")
    expect(page.locator("#upscale-status")).to_contain_text("'wide.png' would get a side")
    upload(page, "upscale-image", photos.save(tmp_path / "small.png", tiny.picture(20, 10)))
    choose(page, "First pass", "upscale_models/4x.pth")
    slide(page, "Strength", 0)
    expect(outcome).to_have_text("It becomes 80x40, and is only enlarged.")
    page.reload()
    expect(outcome).to_have_text("It becomes 80x40, and is only enlarged.")
    (second,) = generate(page, studio, "upscale")
    record = read_record(second)
    assert (record["prompt"], record["upscaler"]) == ("", "upscale_models/4x.pth")
    assert size_of(second) == (80, 40) and read_details(second).texts == photos.TEXTS

    upload(page, "top", first)
    expect(outcome).to_have_text("It becomes 128x128, redrawn in 4 tiles.")
    (again,) = generate(page, studio, "upscale")
    assert jobs.difference(jobs.pixels(again), jobs.pixels(first)) == 0
    press(page, "Control")
    choose(page, "ControlNet", "Demo ControlNet")
    expect(field(page, "Control map")).to_have_value("Canny edges")
    (steered,) = generate(page, studio, "upscale")
    assert read_record(steered)["controls"][0]["controlnet"] == "demo-controlnet"


def test_a_pose_is_shown_and_nobody_gets_a_message_until_another_picture(page, studio, tmp_path):
    Image.new("RGB", (64, 64)).save(empty := tmp_path / "empty.png")
    tiny.picture().save(people := tmp_path / "people.png")
    upload(page, "flux-image", empty)
    choose(page, "Control map", "Pose")
    expect(page.locator("#flux-maps")).to_contain_text("Nobody was found")
    press(page, "Generate")
    expect(page.locator("#flux-status")).to_contain_text("Nobody was found")
    upload(page, "flux-image", people)
    expect(page.locator("#flux-maps img")).to_have_attribute("alt", "Control map: Pose, 64x64")
    reload(page)
    (made,) = generate(page, studio, "flux")
    assert read_record(made)["controls"][0]["preprocess"] == "pose"


def test_a_job_downloads_as_a_client_wants_it_and_restores_from_that(page, studio, tmp_path):
    files = [photos.save(tmp_path / f"in/SKU #{n}.jpg", tiny.picture(seed=n)) for n in (1, 2)]
    cut_out = Image.merge("RGBA", (*tiny.picture().split(), tiny.mask()))
    files.append(photos.save(tmp_path / "in/logo.png", cut_out))
    press(page, "Upscale", "tab")
    slide(page, "Strength", 0)
    slide(page, "Scale", 3)
    press(page, "Batch")
    page.locator("#upscale-files input[type=file]").first.set_input_files(files)
    expect(page.locator("#upscale-batch")).to_contain_text("3 files")
    generate(page, studio, "upscale", count=3)

    dialog = page.locator("#download")
    press(page, "Download as")
    field(page, "Format").select_option("jpeg")
    field(page, "Name").fill("{steam}")
    press(page, "This picture")
    expect(dialog).to_contain_text("the field 'steam', which is unknown")
    field(page, "Name").fill("{stem}")
    archive = downloaded(page, "Its whole job, as a zip", tmp_path)
    expect(dialog).to_contain_text("A JPEG has no transparency")
    with zipfile.ZipFile(archive) as packed:
        assert sorted(packed.namelist()) == ["SKU #1.jpg", "SKU #2.jpg", "logo.jpg"]
        packed.extractall(tmp_path / "out")
    delivered = tmp_path / "out/SKU #1.jpg"
    assert read_details(delivered) == read_details(files[0]) and not photos.has_location(delivered)
    press(page, "Close")

    page.reload()
    page.locator("#queue .job").first.get_by_role("button", name="Download").click()
    assert downloaded(page, "Its whole job, as a zip", tmp_path).read_bytes()[:2] == b"PK"
    press(page, "Close")
    press(page, "History", "tab")
    page.locator('#history [data-action=choose][data-subject^="SKU #2"]').first.click()
    press(page, "Download as")
    expect(field(page, "Name")).to_have_value("{stem}")
    field(page, "Format").select_option("same")
    dialog.get_by_role("checkbox").check()
    single = downloaded(page, "This picture", tmp_path)
    assert single.name == "SKU #2.jpg" and photos.has_location(single)
    expect(dialog).to_have_count(0)
    page.locator('#history [data-action=choose][data-subject^="logo"]').first.click()
    expect(page.locator("#history-details b")).to_contain_text("logo")
    press(page, "Download as")
    expect(dialog.get_by_role("checkbox")).not_to_be_checked()
    assert downloaded(page, "This picture", tmp_path).name == "logo.png"

    upload(page, "top", delivered)
    expect(page.locator("#upscale-outcome")).to_have_text("It becomes 96x96, and is only enlarged.")
    expect(page.locator("#upscale-image img")).to_be_visible()
