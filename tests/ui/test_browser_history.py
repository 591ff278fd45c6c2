"""Restore and Delete, in Chromium."""

from PIL import Image
from playwright.sync_api import expect

from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.store.inputs import digest_of
from tests import tiny
from tests.jobs import wait_until
from tests.ui.driving import field, generate, open_picture, press, reload, upload
from tests.ui.serving import ROOT


def test_restore_brings_the_servers_settings_back_and_delete_leaves_nothing(page, studio, tmp_path):
    record = read_record(ROOT / "tests/released/flux.png") | {"prompt": "zebrasecret", "steps": 2}
    record["run"]["block_cache"] = 0.25
    png = write_png(Image.new("RGB", (8, 8)), tmp_path / "made.png", record)
    tiny.picture(seed=77).save(photo := tmp_path / "photo.png")
    notice = page.locator("#flux-rendering")
    upload(page, "top", png)
    expect(notice).to_have_text("As in the restored picture: first-block caching 0.25.")
    upload(page, "flux-image", photo)
    expect(page.locator("#flux-maps img")).to_have_count(1)
    reload(page)
    expect(notice).to_be_in_viewport()
    press(page, "Pause")
    press(page, "Generate")
    page.locator("#queue .waiting [data-action=cancel]").press("Enter")
    expect(page.locator("#flux-status")).to_contain_text("Cancelled")
    press(page, "Resume")
    (made,) = generate(page, studio, "flux")
    assert read_record(made)["run"]["block_cache"] == 0.25
    press(page, "Use the server's settings")
    expect(notice).to_be_hidden()

    press(page, "History", "tab")
    page.locator(f'#history [data-action=choose][data-subject="{made.name}"]').click()
    page.once("dialog", lambda question: question.accept())
    press(page, "Delete")
    expect(page.get_by_text("Another job still uses")).to_be_visible()
    # A key is dropped if its row changes meanwhile, so the deleted picture's row must be gone.
    expect(page.locator("#queue .job", has_text="zebrasecret")).to_have_count(1)
    page.once("dialog", lambda question: question.accept())
    page.locator("#queue .job", has_text="zebrasecret").filter(has_text="Cancelled").get_by_role(
        "button", name="Remove"
    ).press("Enter")
    expect(page.get_by_text("A tab still has one of its pictures")).to_be_visible()
    expect(page.locator("#queue")).not_to_contain_text("zebrasecret")
    stored = studio.data / ".store/inputs/owner" / digest_of(photo)
    assert (made.exists(), stored.exists()) == (False, True)
    press(page, "Inpaint: SDXL", "tab")
    open_picture(page, photo)
    page.locator(".canvas .surface").click()  # a stroke, so that Undo keeps the photo
    tiny.picture(seed=78).save(other := tmp_path / "other.png")
    open_picture(page, other)
    press(page, "Draw: Flux ControlNet", "tab")
    expect(field(page, "Prompt")).to_have_value("zebrasecret")
    upload(page, "flux-image", other)
    press(page, "Inpaint: SDXL", "tab")
    press(page, "Undo")
    expect(page.locator(".canvas .photo img")).to_have_attribute("alt", photo.name)
    expect(page.locator(".canvas")).to_have_attribute("data-settled", "true")
    assert stored.exists()
    press(page, "Undo")  # the stroke, so that nothing is put aside
    open_picture(page, other)
    wait_until(lambda: not stored.exists())
    assert not any(b"zebrasecret" in f.read_bytes() for f in studio.data.glob(".store/store.db*"))
