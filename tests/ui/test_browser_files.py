"""The page's part in using one's own files: variants, LoRA tags and other tools' pictures."""

from playwright.sync_api import expect

from shardstudio.imaging.metadata.png_record import read_record
from tests import tiny
from tests.checkpoints.originals import original_klein, save
from tests.imaging.metadata.test_other_tools import FORGE, PROMPT, comment, saved
from tests.ui.driving import field, generate, press, upload


def test_a_jpeg_is_restored_and_a_tag_without_a_file_is_dropped(page, studio, tmp_path):
    upload(page, "top", saved(tmp_path / "a.jpg", comment(FORGE)))
    expect(prompt := field(page, "Prompt")).to_have_value(PROMPT)
    prompt.fill("red <lora:gone&amp;:1> <lora:style:0.5> star")
    before = studio.pictures()
    press(page, "Generate")
    expect(page.locator("#flux-tags")).to_contain_text("for this model: gone&amp;.")
    expect(page.locator("#panel")).to_contain_text("names no file")
    press(page, "Drop the tag")
    expect(prompt).to_have_value("red <lora:style:0.5> star")
    expect(page.get_by_role("button", name="Drop the tag")).to_be_hidden()
    expect(page.locator("#panel")).not_to_contain_text("names no file")
    assert studio.pictures() == before


def test_a_files_variant_is_shown_corrected_and_restored(page, studio):
    def enter(label, text):
        field(page, label).fill(text)
        field(page, label).press("Enter")

    file = studio.data.parent / "models/k-kv.safetensors"
    save(original_klein(tiny.klein().transformer.state_dict()), file)
    shown, steps = page.locator("#flux-variant"), field(page, "number input for Steps")
    try:
        expect(shown).to_be_hidden()
        press(page, "Model parts")
        enter("Base", "my-klein")
        enter("Model", file.name)
        expect(shown).to_contain_text("Taken as klein KV, by its name.")
        press(page, "klein base")
        expect(shown).to_contain_text("Taken as klein base, as it was set.")
        expect(steps).to_have_value("50")
        expect(page.locator("#panel")).not_to_contain_text("klein KV")
        steps.fill("2")
        (made,) = generate(page, studio, "flux")
        assert read_record(made)["model_variant"] == "base"
        press(page, "distilled klein")
        expect(steps).to_have_value("4")
        page.reload()
        expect(shown).to_contain_text("Taken as distilled klein, as it was set.")
        upload(page, "top", made)
        expect(shown).to_contain_text("Taken as klein base, for these settings only.")
        (again,) = generate(page, studio, "flux")
        assert read_record(again)["model_variant"] == "base"
        weights = original_klein(tiny.klein().transformer.state_dict())
        save({key: 2 * value for key, value in weights.items()}, file)
        upload(page, "top", again)
        expect(page.get_by_text(f"{file.name} is not the file of that name")).to_be_visible()
    finally:
        file.unlink()
        press(page, "Models", "tab")
        press(page, "Refresh the list")
        expect(page.locator("#models-listing")).to_contain_text("Ready to choose")
