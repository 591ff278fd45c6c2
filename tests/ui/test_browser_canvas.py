"""The canvas in Chromium. What it shows is held against what a job then changes."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image, ImageCms
from playwright.sync_api import expect
from scipy import ndimage

from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.store.inputs import digest_of
from tests.jobs import difference, pixels
from tests.ui.driving import (
    SIZE,
    assert_alike,
    changed,
    drag,
    field,
    generate,
    hand_over,
    made_by,
    on_screen,
    open_picture,
    photo_box,
    picture,
    press,
    reload,
    shown_mask,
    slide,
    upload,
)
from training.scoring import colour_in


@pytest.fixture
def page(page):
    press(page, "Inpaint: SDXL", "tab")
    return page


def test_each_tool_paints_what_then_is_repainted_also_after_a_reload(page, studio, tmp_path):
    source = picture(tmp_path, "blue")
    open_picture(page, source)
    drag(page, (20, 20), (100, 20))
    page.keyboard.press("r")
    drag(page, (200, 140), (140, 80))
    page.keyboard.press("l")
    drag(page, (20, 70), (100, 70), (20, 150))
    page.keyboard.press("e")
    drag(page, (170, 60), (170, 155))
    mask = shown_mask(page) > 0
    painted, erased = [(60, 20), (145, 85), (195, 135), (30, 80)], [(170, 110), (90, 140), (60, 35)]
    assert [mask[y, x] for x, y in painted + erased] == [True] * 4 + [False] * 3
    field(page, "Prompt").fill("red")
    field(page, "Prompt").press("b")  # typing is not a shortcut
    expect(field(page, "Eraser")).to_have_attribute("aria-pressed", "true")
    field(page, "Prompt").press("Backspace")
    (first,) = made_by(page, studio, "inpaint", lambda: page.keyboard.press("Control+Enter"))
    assert_alike(mask, changed(first, source))
    assert read_record(first)["prompt"] == "red"

    reload(page)
    assert np.array_equal(shown_mask(page) > 0, mask)
    page.keyboard.press("Control+z")
    assert shown_mask(page)[110, 170] == 255
    page.keyboard.press("Control+Shift+z")
    assert shown_mask(page)[110, 170] == 0
    press(page, "Mask and seam")
    slide(page, "Grow (px)", 3)
    slide(page, "Feather (px)", 6)
    field(page, "Match colours at the seam").check()
    page.wait_for_function(
        "() => { const c = document.querySelector('.canvas .mask');"
        "const alphas = c.getContext('2d').getImageData(0, 0, c.width, c.height).data;"
        "return alphas.filter((a, i) => i % 4 == 3 && a > 0 && a < 255).length > 10000; }"
    )
    soft = shown_mask(page)
    assert (soft[110, 138], soft[110, 129]) == (255, 0)
    assert 0 < soft[110, 134] < 255
    (second,) = generate(page, studio, "inpaint")
    assert_alike(soft > 0, changed(second, source))
    assert read_record(second)["match_colours"]


def test_nothing_of_a_picture_stays_on_for_the_next(page, studio, tmp_path):
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("The picture is missing")
    hand_over(page, ".canvas .empty", "drop", picture(tmp_path, "blue"))
    expect(page.get_by_alt_text("blue.png")).to_be_visible()
    drag(page, (20, 20), (100, 20))
    press(page, "Invert")
    handle = page.locator(".canvas .handle.right").bounding_box()
    x = 240 + handle["width"] / 2 / (photo_box(page)["width"] / 240)
    drag(page, (x, 80), (x + 16, 80))
    expect(field(page, "Outpaint right (px)")).to_have_value("16")
    drag(page, (20, 20), (50, 20))  # the brush adds to what is shown, inverted or not
    mask = shown_mask(page)
    assert (mask[20, 30], mask[20, 90], mask[100, 100]) == (255, 0, 255)
    (wider,) = generate(page, studio, "inpaint")
    assert pixels(wider).shape == (160, 256, 3)
    assert_alike(mask > 0, (pixels(wider)[:, :240] != (0, 0, 255)).any(axis=2))

    hand_over(page, "body", "paste", lime := picture(tmp_path, "lime"))
    expect(page.get_by_alt_text("lime.png")).to_be_visible()
    assert not shown_mask(page).any()
    expect(field(page, "Invert")).to_have_attribute("aria-pressed", "false")
    expect(field(page, "Outpaint right (px)")).to_have_value("0")
    (tmp_path / "notes.png").write_text("not a picture")
    hand_over(page, ".canvas .surface", "drop", tmp_path / "notes.png")
    expect(page.locator(".canvas")).to_contain_text("'notes.png' is not a picture")
    drag(page, (100, 100), (140, 100))
    field(page, "Remove").check()
    mask = shown_mask(page) > 0
    (made,) = generate(page, studio, "inpaint")
    assert read_record(made)["inputs"]["image"] == digest_of(lime)
    assert read_record(made)["remove"]
    assert not (changed(made, lime) & ~ndimage.binary_dilation(mask)).any()

    upload(page, "top", wider)
    expect(page.get_by_alt_text("blue.png")).to_be_visible()
    expect(field(page, "Invert")).to_have_attribute("aria-pressed", "true")
    (again,) = generate(page, studio, "inpaint")
    assert difference(pixels(again), pixels(wider)) == 0


def test_a_mask_file_joins_the_painting_and_can_be_erased_and_undone(page, studio, tmp_path):
    source = picture(tmp_path, "blue")
    file = Image.new("L", (120, 80))
    file.paste(255, (70, 40, 110, 70))
    file.save(tmp_path / "mask.png")
    file.resize((80, 80)).save(tmp_path / "square.png")
    open_picture(page, source)
    drag(page, (20, 20), (100, 20))
    page.get_by_label("File for the mask").set_input_files(tmp_path / "square.png")
    expect(page.locator(".canvas")).to_contain_text("is 80x80, which is not the shape")
    page.get_by_label("File for the mask").set_input_files(tmp_path / "mask.png")
    expect(page.locator(".canvas .over")).to_have_text("")
    press(page, "Eraser")
    drag(page, (180, 70), (180, 150))
    mask = shown_mask(page) > 0
    assert (mask[20, 60], mask[110, 150], mask[110, 180]) == (True, True, False)
    (made,) = generate(page, studio, "inpaint")
    assert_alike(mask, changed(made, source))
    press(page, "Canvas")
    press(page, "Clear")
    assert not shown_mask(page).any()
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("The mask is missing")
    expect(page.locator("#inpaint-status")).not_to_contain_text("Done")
    for _ in range(3):
        press(page, "Undo")
    assert (shown_mask(page)[20, 60], shown_mask(page)[110, 150]) == (255, 0)


def test_generate_waits_for_an_upload_and_a_click_selects_an_object(page, studio, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    Image.fromarray(noise).resize(SIZE).save(source := tmp_path / "noise.png")
    open_picture(page, source)
    page.keyboard.press("o")
    page.mouse.click(*on_screen(page, (120, 80)))
    (made,) = generate(page, studio, "inpaint")  # while Segment Anything is still starting
    press(page, "Canvas")
    assert_alike(shown_mask(page) > 0, changed(made, source))
    page.mouse.click(*on_screen(page, (120, 80)))  # its next outline, in place of the first
    press(page, "Undo")
    expect(field(page, "Undo")).to_be_disabled()

    press(page, "Redo")
    held = []
    page.route("**/gradio_api/upload", held.append)
    with page.expect_request("**/gradio_api/upload"):
        page.get_by_label("File for the picture").set_input_files(picture(tmp_path, "lime"))
    press(page, "Generate")
    expect(page.locator("#inpaint-generate")).to_have_class(re.compile("waiting"))
    held[0].continue_()
    expect(page.locator("#inpaint-status")).to_contain_text("The mask is missing")


def test_generate_runs_on_what_was_just_typed_sent_or_added(page, studio, tmp_path):
    def at_once():
        page.keyboard.press("Control+Enter")

    open_picture(page, source := picture(tmp_path, "blue"))
    drag(page, (20, 20), (100, 20))
    field(page, "Outpaint left (px)").fill("32")
    (wider,) = made_by(page, studio, "inpaint", at_once)
    assert read_record(wider)["outpaint"] == [32, 0, 0, 0]
    send = "b => { b.click(); document.querySelector('#inpaint-generate').click(); }"
    field(page, "Inpaint this").evaluate(send)
    expect(page.locator("#inpaint-status")).to_contain_text("The mask is missing")
    page.locator("#inpaint-result .tile[title^=Seed]").last.click()
    press(page, "Inpaint this")  # the canvas has it already
    expect(page.get_by_alt_text(wider.name)).to_be_visible()

    drag(page, (20, 20), (100, 20), size=(272, 160))
    mask = shown_mask(page, (272, 160))
    shutil.rmtree(studio.data / ".store/inputs/owner" / digest_of(wider))
    reload(page)
    expect(page.locator(".canvas")).to_contain_text("is no longer stored. Add it again.")
    page.get_by_label("File for the picture").set_input_files(wider)
    expect(page.locator(".canvas .region")).to_be_visible()
    assert np.array_equal(shown_mask(page, (272, 160)), mask)

    Image.new("L", SIZE, 255).save(tmp_path / "blue-mask.png")
    files = [source, tmp_path / "blue-mask.png"]
    page.locator("#inpaint-files input[type=file]").first.set_input_files(files)
    (made,) = made_by(page, studio, "inpaint", at_once)
    assert read_record(made)["inputs"]["mask"] == digest_of(files[1])
    press(page, "Canvas")
    expect(page.locator(".canvas.unused")).to_contain_text("The batch has its own masks")
    hand_over(page, ".canvas .surface", "drop", picture(tmp_path, "lime"))
    expect(page.locator("#inpaint-files-list")).to_contain_text("2 set aside")
    expect(page.locator("#inpaint-batch")).to_be_hidden()


def test_a_phone_photo_is_painted_at_its_real_pixels_in_fullscreen(page, studio, tmp_path):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6000, 4000), (40, 90, 220)).save(
        tmp_path / "photo.jpg", exif=exif, icc_profile=profile
    )
    open_picture(page, tmp_path / "photo.jpg")
    assert photo_box(page)["height"] > 560
    page.keyboard.press("f")
    page.wait_for_function("document.querySelector('.canvas').clientWidth === innerWidth")
    page.keyboard.press("1")
    assert photo_box(page)["width"] == 4000
    page.wait_for_function("document.querySelector('.canvas .photo img').naturalWidth === 4000")
    page.keyboard.press("r")
    drag(page, (1900, 2900), (2101, 3103), size=(4000, 6000))
    expect(page.locator(".canvas .region")).to_contain_text("at 64x64")
    press(page, "Fullscreen")
    field(page, "Prompt").fill("yellow")
    with Image.open(generate(page, studio, "inpaint")[0]) as made:
        assert (made.size, made.info["icc_profile"]) == ((4000, 6000), profile)
        values = np.asarray(made)
    repainted = (values != values[0, 0]).any(axis=2)
    assert Image.fromarray(repainted).getbbox() == (1900, 2900, 2101, 3103)
    assert colour_in(values, repainted) == "yellow"
    expect(page.locator("#panel .map", has_text="demo-inpaint")).to_contain_text("UNet")
    press(page, "Steer with this")
    expect(page.locator("#flux-image img")).to_be_visible()


def test_a_zoom_in_the_same_frame_as_fullscreen_keeps_the_pictures_centre(page, tmp_path):
    def centre(box):
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    at_once = """keys => [...keys].forEach(key =>
        document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true })))"""
    open_picture(page, picture(tmp_path, "blue", (2000, 3000)))
    for keys in ("0f1", "0f+"):  # into fullscreen, and out of it
        page.evaluate(at_once, keys)
        photo, surface = photo_box(page), page.locator(".canvas .surface").bounding_box()
        assert photo["height"] > surface["height"]
        assert centre(photo) == pytest.approx(centre(surface), abs=2)


def test_one_finger_paints_and_two_zoom_over_a_chequerboard(page, tmp_path):
    def touch(kind, *points):
        listed = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(points)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": listed})

    page.set_viewport_size({"width": 390, "height": 800})
    Image.new("RGBA", SIZE, (255, 0, 0, 0)).save(tmp_path / "clear.png")
    open_picture(page, tmp_path / "clear.png")
    session = page.context.new_cdp_session(page)
    seen = pixels(io.BytesIO(page.screenshot(clip=photo_box(page))))[4:-4, 4:-4]
    assert {(200, 200, 200), (255, 255, 255)} <= set(map(tuple, seen.reshape(-1, 3).tolist()))
    a, b, c = (on_screen(page, (x, 80)) for x in (60, 120, 180))
    touch("touchStart", a)
    touch("touchMove", b)
    touch("touchEnd")
    assert (shown_mask(page)[80, 90], shown_mask(page)[80, 170]) == (255, 0)
    width = photo_box(page)["width"]
    touch("touchStart", b)
    touch("touchStart", b, c)
    touch("touchMove", a, c)
    touch("touchEnd")
    assert photo_box(page)["width"] == pytest.approx(2 * width, abs=8)
    press(page, "Undo")
    expect(field(page, "Undo")).to_be_disabled()
