"""The form in Chromium: its layout, what it keeps, and what must leave it alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import ASSETS
from shardstudio.store.inputs import digest_of
from tests.jobs import difference, pixels
from tests.ui.driving import (
    SHAPES,
    choose,
    field,
    generate,
    hand_over,
    open_picture,
    press,
    reload,
    slide,
    start_flux,
    upload,
)
from tests.ui.serving import Server

TABS = {"flux": "Draw: Flux ControlNet", "inpaint": "Inpaint: SDXL", "edit": "Edit"}
UNCLIPPED = "all => all.every(each => each.scrollWidth <= each.clientWidth)"
ON_TOP = """button => {
    const { x, y, height } = button.getBoundingClientRect();
    return [...Array(height | 0).keys()].slice(2, -2)
        .every(down => document.elementFromPoint(x + 30, y + down) === button);
}"""


def number(page, label):
    return field(page, f"number input for {label}")


def test_a_flux_job_is_the_same_after_a_reload_and_a_look_at_a_list_changes_nothing(page, studio):
    start_flux(page, "red shapes")
    choose(page, "Control map", "Soft edges")
    field(page, "Add a LoRA").fill("sty")  # a search that is given up adds nothing
    field(page, "Prompt").click()
    field(page, "Add a LoRA").fill("me/style")
    page.keyboard.press("Enter")
    expect(page.locator(".lora-row")).to_have_text(["me/style"])
    field(page, "Remove me/style").click()
    choose(page, "Add a LoRA", "style.safetensors")
    field(page, "Weight of style.safetensors").fill("0.35")
    press(page, "Control")
    typed = {"Steps": 3, "Guidance": 2.2, "Control scale": 0.55, "Control end": 0.9}
    for label, value in typed.items():
        slide(page, label, value)

    def look_at_the_lists():
        for label in ("Model", "ControlNet", "Control map"):
            field(page, label).click()
            page.keyboard.press("Tab")
            field(page, "Prompt").click()
        expect(page.get_by_role("listbox")).to_have_count(0)

    look_at_the_lists()
    (first,) = generate(page, studio, "flux")
    press(page, "Reuse")
    expect(field(page, "Seed")).to_have_value(str(read_record(first)["seed"]))
    reload(page)
    press(page, "Control")
    look_at_the_lists()
    expect(page.locator("#flux-maps img")).to_have_attribute(
        "alt", "Control map: Soft edges, 64x64"
    )
    (second,) = generate(page, studio, "flux")
    record = read_record(second)
    (control,) = record["controls"]
    assert [record["steps"], record["guidance"], control["scale"], control["end"]] == [
        *typed.values()
    ]
    assert record["loras"] == [{"name": "style.safetensors", "weight": 0.35}]
    assert difference(pixels(second), pixels(first)) == 0
    expect(page.locator("#flux-result .tile[aria-pressed=true]")).to_have_text("red shapes")

    page.locator("#flux-maps button").click()
    choose(page, "Size", "128x128")
    choose(page, "Control map", "Gray")
    expect(page.locator("#flux-maps img")).to_have_attribute("alt", "Control map: Gray, 128x128")
    expect(page.locator("#flux-result .caption")).to_have_text("Control map: Gray, 128x128")
    upload(page, "top", first)
    expect(field(page, "Size")).to_have_value("Automatic")
    expect(page.locator("#flux-maps img")).to_have_attribute(
        "alt", "Control map: Soft edges, 64x64"
    )
    expect(number(page, "Control scale")).to_have_value("0.55")


def test_every_upload_goes_through_our_reader(page, studio, tmp_path):
    gray = np.asarray(Image.open(SHAPES).convert("L"))
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    (tmp_path / "notes.png").write_text("not a picture")
    start_flux(page, "")
    hand_over(page, "#flux-image img", "drop", tmp_path / "notes.png")
    expect(page.locator("#flux-image")).to_contain_text("'notes.png' is not a picture")
    expect(page.get_by_alt_text("Control picture: shapes.png")).to_be_visible()
    (tmp_path / "list.txt").write_bytes(bytes(2**21))
    page.locator("#flux-workspace .fold input[type=file]:not([aria-label])").first.set_input_files(
        tmp_path / "list.txt"
    )
    expect(page.locator(".toast-wrap")).to_contain_text("not a plain text file")  # Generate goes on
    press(page, "Remove: Control picture")
    page.locator("#flux-init").hover()
    hand_over(page, "body", "paste", tmp_path / "deep.png")
    slide(page, "Strength", 0.1)
    (made,) = generate(page, studio, "flux")
    assert np.abs(pixels(made) - gray[..., None]).mean() < 15


def test_an_example_leaves_my_picture_mask_and_prompt_alone(page, studio):
    press(page, "Inpaint: SDXL", "tab")
    open_picture(page, SHAPES)
    field(page, "Outpaint left (px)").fill("16")
    field(page, "Prompt").fill("my own words")
    (example,) = generate(page, studio, "inpaint", button="Try: yellow")
    assert (read_record(example)["prompt"], pixels(example).shape[1]) == ("yellow", 64)
    (own,) = generate(page, studio, "inpaint")
    record = read_record(own)
    assert (record["prompt"], record["outpaint"]) == ("my own words", [16, 0, 0, 0])
    assert record["inputs"] == {"image": digest_of(SHAPES)}


@pytest.mark.parametrize("size", [(1440, 900), (390, 800)])
def test_generate_and_its_message_are_in_view_with_every_fold_open(page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    for kind, title in TABS.items():
        press(page, title, "tab")
        stage = page.locator(f"#{kind}-workspace .stage").bounding_box()
        assert stage["width"] > size[0] / 2
        if size[0] > 1000:
            assert stage["height"] > 0.8 * size[1]
            for label in ("Model", "Size", "Seed", "number input for Guidance"):
                expect(field(page, label)).to_be_in_viewport(ratio=1)
        for fold in page.locator(f"#{kind}-workspace .fold-title:visible").all():
            fold.click()
        field(page, "Values down").fill("1")
        page.keyboard.press("Control+Enter")
        message = page.locator(f"#{kind}-status .failed")
        expect(message).to_contain_text("A sweep has values but no setting")
        for part in (message, page.locator(f"#{kind}-generate")):
            expect(part).to_be_in_viewport(ratio=0.99)
        page.evaluate("scrollTo(0, 0)")
        assert page.locator(f"#{kind}-generate").evaluate(ON_TOP)
        assert page.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_the_panel_folds_to_bars_and_another_page_follows_the_hardware(page, studio):
    other = page.context.new_page()
    other.goto(studio.address)
    expect(other.locator("#panel .verdict")).to_be_visible()
    field(page, "Prompt").fill("only here")
    reload(other)
    expect(field(other, "Prompt")).to_have_value("")
    press(page, "GPUs")
    reload(page)
    expect(page.locator("#panel .figures").first).to_be_hidden()
    expect(page.locator("#panel .bar.live").last).to_be_visible()
    assert page.locator("#flux-workspace .stage").bounding_box()["width"] > 950
    press(page, "Hardware", "tab")
    for strategy in ("replicas", "stages"):
        page.locator("#hardware-strategy").get_by_text(strategy).click()
        press(page, "Apply")
        expect(other.locator("#panel .verdict")).to_contain_text(strategy)


def test_a_stored_form_of_version_1_opens_after_a_restart_on_eight_cards(browser, tmp_path):
    """The sample names pictures that an earlier run of the server stored."""
    for name in ("shapes.png", "scene.png", "scene-mask.png"):
        folder = tmp_path / "data/.store/inputs/owner" / digest_of(ASSETS / "examples" / name)
        folder.mkdir(parents=True)
        shutil.copy(ASSETS / "examples" / name, folder)
    sample = json.loads((Path(__file__).parent / "stored/form-v1.json").read_text())
    items = [{"name": name, "value": json.dumps(value)} for name, value in sample.items()]
    with Server(tmp_path, "--demo", "--virtual-gpus", "8") as server:
        state = {"cookies": [], "origins": [{"origin": server.address, "localStorage": items}]}
        viewport = {"width": 1280, "height": 800}
        with browser.new_context(storage_state=state, viewport=viewport) as context:
            page = context.new_page()
            page.goto(server.address)
            expect(page.locator(".canvas .region")).to_be_visible()  # in the tab that was open
            expect(page.locator("#panel .gpu")).to_have_count(8)
            for part in (page.locator("#unload"), page.locator("#panel .gpu").last):
                expect(part).to_be_in_viewport(ratio=0.99)
            names = page.locator("#panel .gpu b")
            assert names.evaluate_all(UNCLIPPED)
            (made,) = generate(page, server, "inpaint")
            expect(page.locator("#panel .map")).to_be_in_viewport(ratio=0.99)
            expect(page.locator("#panel .share").nth(7)).to_be_visible()
            assert page.locator("#panel .share").evaluate_all(UNCLIPPED)
            for figure in page.locator("#panel .share small").all():
                expect(figure).to_have_css("font-size", "10px")
            record = read_record(made)
            assert (record["prompt"], record["seed"], record["grow"]) == ("purple", 12, 1)
            repainted = (pixels(made)[:, 8:] != pixels(ASSETS / "examples/scene.png")).any(axis=2)
            assert (repainted[3, 3], repainted[3, 60], repainted[60, 3], repainted[60, 60]) == (
                *(True, True, True, False),
            )
            press(page, "Draw: Flux ControlNet", "tab")
            expect(page.locator("#flux-maps img")).to_have_attribute(
                "alt", "Control map: Gray, 64x64"
            )
            expect(field(page, "Weight of style.safetensors")).to_have_value("0.5")
            expect(page.locator("#flux-batch")).to_contain_text("2 pictures for each prompt")
            press(page, "Edit", "tab")
            expect(page.locator("#edit-image")).to_contain_text("'gone.png' is no longer stored")
            press(page, "Generate")
            expect(page.locator("#edit-status")).to_contain_text("'gone.png' is no longer stored")
            press(page, "Hardware", "tab")
            page.locator("#hardware-gpus").get_by_label("GPU 2").uncheck()
            press(page, "Apply")
            expect(page.locator("#panel .gpu.off")).to_contain_text("not selected")
            assert page.locator("#panel .gpu.off header, #panel .gpu b").evaluate_all(UNCLIPPED)
