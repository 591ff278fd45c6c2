"""The queue, overnight work and History in Chromium, with their second steps."""

import os
import re
import shutil
import time

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import ASSETS
from shardstudio.store.inputs import digest_of
from tests.imaging.metadata.test_metadata import STORED
from tests.jobs import difference, pixels
from tests.ui.driving import choose, field, generate, open_picture, press, reload, slide

EXAMPLES = ASSETS / "examples"
CTRL_ENTER_TWICE = """async () => {
    for (const key of ["Control", "Enter", "Control", "Enter"]) {
        const options = { key, ctrlKey: true, bubbles: true };
        document.body.dispatchEvent(new KeyboardEvent("keydown", options));
        await new Promise(done => setTimeout(done));
    }
}"""


def job(page, prompt):
    return page.locator("#queue .job", has=page.get_by_text(prompt, exact=True))


def act(page, prompt, label, **how):
    page.wait_for_timeout(1000)  # a row that has just moved takes no Cancel
    job(page, prompt).get_by_role("button", name=label).first.click(**how)


def test_every_generate_is_a_job_in_a_second_tab_and_after_a_reload(page, studio):
    prompts, before = ["red <b>1</b>", "green 2", "blue 3"], len(studio.pictures())
    listed = page.locator("#queue .job.waiting .prompt")
    slide(page, "Steps", 2)
    press(page, "Pause")
    expect(page.locator("#queue")).to_contain_text("The queue is paused")
    for count, prompt in enumerate(prompts, 1):
        field(page, "Prompt").fill(prompt)
        press(page, "Generate")
        expect(listed).to_have_text(prompts[:count])
    field(page, "Prompt").fill("twice")
    page.locator("#flux-generate").dblclick()  # which is one job
    page.keyboard.press("a")  # a key between two presses makes them two jobs
    page.evaluate(CTRL_ENTER_TWICE)
    expect(job(page, "twice")).to_have_count(2)
    act(page, "twice", "Cancel")
    expect(listed).to_have_count(4)
    act(page, "twice", "To front")
    expect(listed.first).to_have_text("twice")
    page.locator("#flux-cancel").dblclick()  # which is for one job
    expect(listed).to_have_text(prompts)

    other = page.context.new_page()
    other.goto(studio.address)
    act(other, "blue 3", "To front")
    expect(other.locator("#queue .prompt").first).to_have_text("blue 3")
    act(other, "green 2", "Cancel")
    expect(job(other, "green 2")).to_contain_text("Cancelled")
    other.close()
    expect(listed).to_have_text(["blue 3", "red <b>1</b>"])
    reload(page)
    expect(page.locator("#flux-status")).to_contain_text("Paused by the owner. 1 more job to come")
    act(page, "green 2", "Retry", click_count=2)
    expect(listed).to_have_count(3)
    press(page, "Resume")
    expect(page.locator("#queue [data-action=pause]")).to_be_visible()
    page.mouse.down(click_count=2)  # the rest of a double click, which lands on Pause
    page.mouse.up(click_count=2)
    expect(job(page, "green 2")).to_contain_text("Done in")
    expect(page.locator(".toast-body.error")).to_have_count(0)
    expect(page.locator("#flux-status")).to_contain_text("Done in")
    made = {read_record(path)["prompt"]: path for path in studio.pictures()[before:]}
    assert (set(made), len(studio.pictures())) == (set(prompts), before + 3)

    reload(page)
    shown = page.locator("#flux-result .surface > img")
    expect(shown).to_have_attribute("src", re.compile(studio.pictures()[-1].name))
    press(page, "Edit", "tab")
    act(page, "blue 3", "Show its pictures")
    expect(shown).to_have_attribute("src", re.compile(made["blue 3"].name))
    expect(shown).to_be_visible()
    assert job(page, "blue 3").locator("img").evaluate("image => image.naturalWidth") == 64

    press(page, "History", "tab")
    field(page, "Search").fill(made["blue 3"].name)
    expect(page.locator("#history .total")).to_have_text("1 picture")
    page.locator("#history .thumbnail-item").click()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(job(page, "blue 3").locator("img")).to_have_count(0)
    press(page, "Draw: Flux ControlNet", "tab")
    expect(shown).not_to_have_attribute("src", re.compile(made["blue 3"].name))


def test_a_picked_picture_stays_in_view_while_its_job_goes_on(page):
    strip = page.locator("#flux-result .tile:has(img[src*='-70'])")
    shown = page.locator("#flux-result .surface > img")
    field(page, "Seed").fill("7000")
    press(page, "Batch")
    slide(page, "Count", 64)
    press(page, "Generate")
    expect(strip.nth(1).locator("img")).to_have_attribute("src", re.compile(r"-70\d\d\.png"))
    press(page, "Pause")
    expect(page.locator("#flux-status")).to_contain_text("Paused by the owner")
    page.wait_for_timeout(1000)  # for the last picture to be listed
    strip.first.click()
    picked, listed = shown.get_attribute("src"), strip.count()
    press(page, "Resume")
    expect(strip.nth(listed)).to_be_attached()
    press(page, "Cancel")
    expect(page.locator("#flux-status")).to_contain_text("Cancelled. Finished pictures are kept.")
    expect(shown.first).to_have_attribute("src", picked)
    for tile in (strip.first, strip.nth(1)):  # pictures in flight may end in any order
        tile.click()
        press(page, "Reuse")
        seed = re.search(r"-(70\d\d)\.png", tile.locator("img").get_attribute("src"))[1]
        expect(field(page, "Seed")).to_have_value(seed)
    press(page, "Random")
    expect(field(page, "Seed")).to_have_value("-1")
    press(page, "Clear the batch")
    expect(field(page, "number input for Count")).to_have_value("1")


def test_a_folder_with_a_sweep_then_one_of_its_pictures_restored_and_repeated(
    page, studio, tmp_path
):
    for name in ("harbour", "hill"):
        Image.open(EXAMPLES / "scene.png").resize((1500, 1500)).save(tmp_path / f"{name}.jpg")
    mask = Image.open(EXAMPLES / "scene-mask.png").resize((1500, 1500), Image.Resampling.BICUBIC)
    mask.save(tmp_path / "hill-mask.png")
    press(page, "Inpaint: SDXL", "tab")
    press(page, "Batch")
    page.locator("#inpaint-files input[type=file]").last.set_input_files(tmp_path)
    choose(page, "Sweep across", "Steps")
    field(page, "Values across").fill("2, 3")
    field(page, "Prompt").fill("purple overnight")
    expect(page.locator("#inpaint-batch")).to_contain_text(
        "3 files in place of one picture; a sweep"
    )
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("no mask for 'harbour.jpg'")
    is_kept = "digest => Object.values(sessionStorage).join().includes(digest)"
    for version in (Image.new("L", mask.size), mask.rotate(180)):  # empty, and then corrected
        version.save(tmp_path / "harbour-mask.png")
        with page.expect_file_chooser() as chooser:
            press(page, "Add pictures")
        chooser.value.set_files(tmp_path / "harbour-mask.png")
        page.wait_for_function(is_kept, arg=digest_of(tmp_path / "harbour-mask.png"))
        expect(page.locator("#inpaint-batch")).to_contain_text("4 files")
    expect(page.locator(".toast-wrap")).to_contain_text("Replaced 1 mask")
    reload(page)
    expect(page.locator("#inpaint-batch")).to_contain_text("4 files")
    made = generate(page, studio, "inpaint", count=6)
    assert sorted(re.sub(r"-\d+\.png", "", path.name) for path in made) == [
        f"{name}-inpaint-{ending}"
        for name, first in (("harbour", 0), ("hill", 2))
        for ending in (f"00{first}", f"00{first + 1}", "grid.png")
    ]

    original = next(path for path in made if path.name.startswith("hill-inpaint-003"))
    press(page, "History", "tab")
    field(page, "Search").fill("overnight")
    expect(page.locator("#history .total")).to_have_text("6 pictures")
    field(page, "Search").fill("hill-inpaint-003")
    expect(page.locator("#history .total")).to_have_text("1 picture")
    page.locator("#history .thumbnail-item").click()
    press(page, "Restore its settings")
    expect(page.locator(".toast-wrap")).to_contain_text("with its input pictures")
    expect(page.locator("#inpaint-batch")).to_be_hidden()
    (again,) = generate(page, studio, "inpaint")
    assert read_record(again)["inputs"] == read_record(original)["inputs"]
    assert difference(pixels(again), pixels(original)) == 0

    press(page, "Batch")
    choose(page, "Sweep down", "Seed")
    press(page, "Clear the batch")
    expect(field(page, "Sweep down")).to_have_value("None")
    open_picture(page, EXAMPLES / "scene.png")  # the restored mask goes with its picture
    press(page, "Generate")
    expect(page.locator("#inpaint-status")).to_contain_text("mask is missing")


def test_history_keeps_its_place_while_it_changes(page, studio):
    def add(number):
        path = studio.data / f"20200101-00{number:02d}00-place.png"
        shutil.copyfile(STORED / ("edit-v1.png" if number % 10 else "flux-v1.png"), path)
        os.utime(path, (time.time() - 1e6,) * 2)  # so that no test takes it for a new result
        return path

    paths = [add(number) for number in range(30)]
    total, cells = page.locator("#history .total"), page.locator("#history .cell")
    press(page, "History", "tab")
    field(page, "Search").fill("PLACE")
    expect(total).to_have_text("1 to 24 of 30 pictures")
    press(page, "Older")
    expect(total).to_have_text("25 to 30 of 30 pictures")
    cells.first.locator(".thumbnail-item").click()
    expect(page.locator("#history-details")).to_contain_text("2020-01-01 00:05")
    paths.append(add(31))
    expect(total).to_have_text("26 to 31 of 31 pictures")
    press(page, "Models", "tab")
    press(page, "History", "tab")
    expect(total).to_have_text("26 to 31 of 31 pictures")
    expect(page.locator("#history-details")).to_contain_text(paths[5].name)
    assert np.all(cells.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)"))

    cells.last.get_by_label("Star", exact=True).click()
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Delete")
    expect(cells.get_by_label("Remove the star")).to_have_count(1)
    assert paths[5].exists()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(total).to_have_text("26 to 30 of 30 pictures")
    expect(page.get_by_role("button", name="Restore its settings")).to_be_hidden()
    assert [path for path in paths if not path.exists()] == [paths[5]]
    choose(page, "Task", "Draw")
    expect(total).to_have_text("3 pictures")
    choose(page, "Made with", "demo-edit")
    expect(total).to_have_text("Nothing matches.")

    reload(page)
    expect(field(page, "Made with")).to_have_value("demo-edit")
    expect(total).to_have_text("Nothing matches.")
    choose(page, "Made with", "All models")
    field(page, "Starred only").check()
    expect(cells).to_have_count(1)
    paths[0].unlink()
    expect(total).to_have_text("Nothing matches.")
