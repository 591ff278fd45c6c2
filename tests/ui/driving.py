"""What a user does in the page."""

import io
import re
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

from shardstudio.settings import ASSETS
from tests.jobs import pixels, wait_until

SHAPES = ASSETS / "examples/shapes.png"
SIZE = 240, 160  # of a picture on the canvas


def field(page, label):
    return page.get_by_label(label, exact=True).locator("visible=true").first


def slide(page, label, value):
    field(page, f"number input for {label}").fill(str(value))


def press(page, name, role="button"):
    page.get_by_role(role, name=re.compile(rf"^{re.escape(name)}\W*$")).locator(
        "visible=true"
    ).first.click()
    # Gradio resets the fields of an accordion or a tab just before it first paints them.
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()


def upload(page, box, path):
    page.locator(f"#{box} input[type=file]").set_input_files(path)


def reload(page):
    page.reload()
    expect(page.locator("#panel .verdict")).to_be_visible()


def start_flux(page, prompt):
    upload(page, "flux-image", SHAPES)
    field(page, "Prompt").fill(prompt)
    expect(page.locator("#flux-maps img")).to_have_count(1)


def open_picture(page, path):
    page.get_by_label("File for the picture").set_input_files(path)
    expect(page.locator(".canvas .photo img")).to_have_attribute("alt", path.name)


def made_by(page, studio, kind, action, count=1):
    """The status may still be an earlier job's, so the result is waited for."""
    before = len(studio.pictures())
    action()
    status = page.locator(f"#{kind}-status")
    try:
        wait_until(lambda: len(studio.pictures()) == before + count, 90)
    except AssertionError:
        pytest.fail(status.inner_text())
    made = studio.pictures()[before:]
    shown = page.locator(f"#{kind}-result .surface > img")
    names = "|".join(re.escape(quote(path.name)) for path in made)
    expect(shown).to_have_attribute("src", re.compile(names), timeout=15_000)
    expect(shown).to_be_visible()
    expect(status).to_contain_text("Done in", timeout=15_000)
    return made


def generate(page, studio, kind, count=1, button="Generate"):
    return made_by(page, studio, kind, lambda: press(page, button), count)


def hand_over(page, selector, event, path):
    """A file is dropped on an element, or pasted there."""
    script = """(target, [type, name, bytes]) => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(bytes)], name));
        const Kind = type === "drop" ? DragEvent : ClipboardEvent;
        const options = { dataTransfer: files, clipboardData: files };
        target.dispatchEvent(new Kind(type, { ...options, bubbles: true, cancelable: true }));
    }"""
    page.locator(selector).first.evaluate(script, [event, path.name, list(path.read_bytes())])


def picture(folder, colour, size=SIZE):
    Image.new("RGB", size, colour).save(folder / f"{colour}.png")
    return folder / f"{colour}.png"


def photo_box(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator(".canvas .photo img").bounding_box()


def on_screen(page, point, size=SIZE):
    box = photo_box(page)
    x, y = point[0] * box["width"] / size[0], point[1] * box["height"] / size[1]
    return box["x"] + x, box["y"] + y


def drag(page, *points, size=SIZE):
    first, *rest = (on_screen(page, point, size) for point in points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point, steps=2)
    page.mouse.up()


def shown_mask(page, size=SIZE):
    """From the pixels of the canvas's overlay, once the server has answered for it."""
    expect(page.locator(".canvas")).to_have_attribute("data-settled", "true")
    box, layer = photo_box(page), page.locator(".canvas .mask")
    origin = layer.bounding_box()
    script = "c => new Promise(done => c.toBlob(async b => done([...await b.bytes()])))"
    alpha = Image.open(io.BytesIO(bytes(layer.evaluate(script)))).getchannel("A")
    left, top = box["x"] - origin["x"], box["y"] - origin["y"]
    part = left, top, left + box["width"], top + box["height"]
    return np.asarray(alpha.resize(size, Image.Resampling.NEAREST, part))


def changed(result, source):
    return (pixels(result) != pixels(source)).any(axis=2)


def assert_alike(shown, repainted):
    """But for the screen's rounding at the edge."""
    assert shown.any()
    assert not (repainted & ~ndimage.binary_dilation(shown)).any()
    assert repainted[ndimage.binary_erosion(shown)].mean() > 0.99
