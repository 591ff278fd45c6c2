"""The page in Chromium at 1280 x 800: lost work, stray clicks, and what is in view."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from shardstudio.imaging.metadata.png_record import read_record
from tests.ui.driving import (
    SHAPES,
    choose,
    drag,
    field,
    generate,
    hand_over,
    on_screen,
    open_picture,
    picture,
    press,
    reload,
    shown_mask,
    slide,
    upload,
)

# A second click, which lands on the row that has just come under the pointer.
CLICK_AS_IT_MOVES = """() => {
    const list = document.querySelector("#queue");
    new MutationObserver(() => {
        if (window.hasClicked || list.querySelector(".prompt").textContent !== "four") return;
        const button = [...list.querySelectorAll("[data-action=front]")].at(-1);
        for (const type of ["pointerdown", "click"]) {
            button.dispatchEvent(new PointerEvent(type, { bubbles: true, detail: 1 }));
        }
        window.hasClicked = true;
    }).observe(list, { subtree: true, attributeFilter: ["data-subject"] });
}"""


@pytest.fixture
def page(page):
    page.set_viewport_size({"width": 1280, "height": 800})
    return page


def expect_in_view(locator):
    expect(locator).to_be_in_viewport(ratio=0.95)


def scroll_settings(page, kind):
    page.locator(f"#{kind}-workspace .settings").first.evaluate("c => c.scrollTo(0, 9999)")


def test_work_done_offline_outlasts_its_reload(page, tmp_path):
    press(page, "Inpaint: SDXL", "tab")
    open_picture(page, picture(tmp_path, "blue"))
    drag(page, (20, 20), (100, 20))
    shown_mask(page)
    page.context.set_offline(True)
    drag(page, (20, 60), (100, 60))
    expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
    expect(page.locator("#connection-lost")).to_be_visible()
    expect(page.locator(".canvas .updating")).to_be_visible()
    drag(page, (20, 100), (100, 100))
    field(page, "Prompt").fill("typed offline")
    slide(page, "Steps", 5)
    field(page, "Remove").check()
    choose(page, "Size", "128x128")
    field(page, "Add a LoRA").fill("me/style")
    page.keyboard.press("Enter")
    expect(page.locator(".lora-row")).to_have_text(["me/style"])
    press(page, "Lasso")
    page.mouse.move(*on_screen(page, (160, 120)))
    page.mouse.down()
    for corner in ((220, 120), (220, 150)):
        page.mouse.move(*on_screen(page, corner))
    field(page, "Size").fill("96x80")  # it keeps the focus, and the lasso stays open
    with page.expect_event("load"):
        page.context.set_offline(False)
    page.mouse.up()
    expect(field(page, "Prompt")).to_have_value("typed offline")
    expect(field(page, "number input for Steps")).to_have_value("5")
    expect(field(page, "Remove")).to_be_checked()
    expect(field(page, "Size")).to_have_value("96x80")
    expect(page.locator(".lora-row")).to_have_text(["me/style"])
    mask = shown_mask(page)
    assert mask[[20, 60, 100, 140], 60].tolist() == [255, 255, 255, 0]
    assert mask[128, 210] == 255
    expect(page.locator(".canvas .updating")).to_be_hidden()


def test_the_canvas_keeps_a_replaced_mask_and_its_buttons_do_as_they_say(page, tmp_path):
    press(page, "Inpaint: SDXL", "tab")
    open_picture(page, picture(tmp_path, "blue"))
    drag(page, (20, 20), (100, 20))
    press(page, "Hide")
    hand_over(page, ".canvas .surface", "drop", picture(tmp_path, "lime"))
    expect(page.locator(".canvas")).to_contain_text("Undo brings both back")
    expect(field(page, "Hide")).to_have_attribute("aria-pressed", "false")
    hand_over(page, "body", "paste", picture(tmp_path, "red"))
    expect(page.get_by_alt_text("red.png")).to_be_visible()
    press(page, "Undo")
    expect(page.get_by_alt_text("blue.png")).to_be_visible()
    press(page, "Redo")
    expect(page.get_by_alt_text("red.png")).to_be_visible()
    reload(page)
    press(page, "Undo")
    expect(page.get_by_alt_text("blue.png")).to_be_visible()
    assert shown_mask(page)[20, [60, 140]].tolist() == [255, 0]

    press(page, "Invert")
    file = Image.new("L", (240, 160))
    file.paste(255, (50, 0, 240, 40))
    file.save(tmp_path / "mask.png")
    page.get_by_label("File for the mask").set_input_files(tmp_path / "mask.png")
    page.wait_for_function("Object.values(sessionStorage).join().includes('mask.png')")
    assert shown_mask(page)[20, [30, 60, 140]].tolist() == [0, 255, 255]
    press(page, "Clear")
    assert not shown_mask(page).any()
    press(page, "Undo")
    assert shown_mask(page)[20, [30, 60, 140]].tolist() == [0, 255, 255]
    press(page, "Clear")

    held, square = [], '{{"result": [[[[{0}, 60], [{1}, 60], [{1}, 100], [{0}, 100]]]]}}\n'
    page.route("**/studio/select", lambda route: held.append(route))
    page.keyboard.press("o")
    with page.expect_request("**/studio/select"):
        for x in (40, 200):
            page.mouse.click(*on_screen(page, (x, 80)))
    with page.expect_request("**/studio/select"):
        held[0].fulfill(body=square.format(20, 60))
    on_screen(page, (0, 0))  # lets the route's handler run
    held[1].fulfill(body=square.format(180, 220))
    expect(page.locator(".canvas")).not_to_have_class(re.compile("busy"))
    assert shown_mask(page)[80, [40, 120, 200]].tolist() == [255, 0, 255]

    press(page, "Mask and seam")
    held.clear()
    page.route("**/queue/join*", lambda route: held.append(route))
    slide(page, "Grow (px)", 9)
    expect(page.locator(".canvas.stale .updating")).to_be_visible()
    for route in held:
        route.continue_()
    page.unroute("**/queue/join*")
    assert shown_mask(page)[80, 66] == 255


def test_the_queue_takes_no_stray_click(page):
    prompts, listed = ["one", "two", "three", "four"], page.locator("#queue .waiting .prompt")
    press(page, "Pause")
    try:
        for count, prompt in enumerate(prompts, 1):
            field(page, "Prompt").fill(prompt)
            page.locator("#flux-generate").dblclick()
            expect(listed).to_have_text(prompts[:count])
        expect_in_view(page.locator("#queue .waiting").last)
        page.evaluate(CLICK_AS_IT_MOVES)
        page.locator("#queue .waiting").last.get_by_text("To front").click()
        page.wait_for_function("window.hasClicked")
        page.locator("#queue .waiting").nth(1).get_by_text("Cancel").click()
        expect(listed).to_have_text(["four", "two", "three"])
    finally:
        while count := listed.count():
            page.locator("#queue [data-action=cancel]").first.press("Enter")
            expect(listed).to_have_count(count - 1)
        press(page, "Resume")
        expect(page.locator("#queue")).not_to_contain_text("The queue is paused")


def test_a_batch_loses_one_file_gives_way_to_a_picture_and_its_grid_restores(
    page, studio, tmp_path
):
    (broken := tmp_path / "broken.png").write_text("not a picture")
    press(page, "Edit", "tab")
    press(page, "Batch")
    page.locator("#edit-files input[type=file]").first.set_input_files([SHAPES, broken])
    field(page, "Instruction").fill("make the circle red")
    press(page, "Generate")
    expect(page.locator("#edit-status")).to_contain_text("'broken.png' is not a picture")
    press(page, "Remove broken.png")
    choose(page, "Sweep across", "Steps")
    field(page, "Values across").fill("1, 2")
    *cells, grid = generate(page, studio, "edit", count=3)
    expect(page.locator("#panel .map").first).to_contain_text("edit")
    for row in page.locator("#panel .map:nth-child(-n + 2 of .map) .map-row").all():
        expect_in_view(row)

    page.locator("#edit-result .tile[title^=make]").last.click()
    scroll_settings(page, "edit")
    press(page, "Edit this")
    expect_in_view(page.locator("#edit-image img"))
    expect(page.locator("#edit-batch")).to_have_text("Generate runs a batch: a sweep of steps.")
    press(page, "Use these pictures again")
    expect(page.locator("#edit-batch")).to_contain_text("1 file in place of one picture")
    scroll_settings(page, "edit")
    hand_over(page, "body", "paste", broken)
    expect_in_view(page.locator("#edit-image .message.fault"))
    upload(page, "edit-image", SHAPES)
    expect(page.locator("#edit-batch")).not_to_contain_text("1 file")

    press(page, "Clear the batch")
    upload(page, "top", grid)
    expect(page.locator(".toast-wrap")).to_contain_text("Settings and sweep restored")
    expect(field(page, "Values across")).to_have_value("1, 2")
    *again, _ = generate(page, studio, "edit", count=3)
    for key in ("steps", "seed", "inputs"):
        made, remade = (sorted(str(read_record(p)[key]) for p in each) for each in (cells, again))
        assert made == remade


def test_the_hardware_tab_is_in_reach_and_takes_cards_as_typed(page):
    page.get_by_role("tab", name="Hardware").click()
    cards = page.locator("#hardware-assume input")
    for typed, count in (("3090", 1), ("2x3090", 2)):
        cards.fill("")
        cards.press_sequentially(typed)
        cards.press("Enter")
        expect(page.locator("#hardware-plan .planned", has_text="RTX 3090")).to_have_count(count)
        expect(cards).to_have_value(typed)
    second = page.locator("#hardware-gpus").get_by_label("GPU 1")
    try:
        second.uncheck()
        press(page, "Apply")
        expect(page.locator("#panel .gpu[data-gpu='1']")).to_contain_text("not selected")
    finally:
        second.check()
        press(page, "Apply")
        expect(page.locator("#panel")).not_to_contain_text("not selected")
