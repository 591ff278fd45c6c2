"""The Hardware tab and the banner, in a browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from shardstudio.cli.main import main
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import sources
from shardstudio.settings.tab_choices import restore_hardware
from tests.ui.driving import generate, press


def field(page, label):
    """A text box's label includes its hint."""
    return page.get_by_label(re.compile(rf"^\s*{re.escape(label)}")).locator("visible=true").first


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()


def enter(page, label, text):
    field(page, label).fill(text)
    field(page, label).press("Enter")


def open_hardware(page):
    press(page, "Hardware", "tab")
    expect(page.locator("#hardware-plan .answer")).to_be_visible()


def apply(page, words):
    press(page, "Apply")
    expect(page.locator("#hardware-applied")).to_contain_text(words)


def test_other_cards_get_the_answer_of_the_plan_command(page, capsys):
    def expect_as_plan(job, *flags):
        assert main(["plan", "flux", "--controlnet", "none", "--json", *flags]) == 0
        plan = json.loads(capsys.readouterr().out)
        # From its text, since the JSON's figures are rounded already.
        assert main(["plan", "flux", "--controlnet", "none", *flags]) == 0
        times = r"Estimated: (.+) a step, (.+) for one picture, (.+) each in a batch"
        step, one, each = re.search(times, capsys.readouterr().out).groups()
        start = (
            f"Fits, with {plan['strategy']} FLUX.1-dev without a control, {job} {one} one picture "
            f"{each} each of a batch {step} a step "
            f"{plan['reason']}"
        )
        words = r"\s*".join(map(re.escape, start.split()))
        expect(page.locator("#hardware-plan")).to_have_text(re.compile(rf"^\s*{words}"))
        return plan["strategy"]

    enter(page, "Size", "128x128")
    open_hardware(page)
    expect(page.locator("#hardware-plan")).to_contain_text("Demo Flux without a control, 128x128")
    choose(page, "Plan for", "2x3090")
    assert expect_as_plan("1024x1024, 28 steps", "--assume-gpus", "2x3090") != "stages"
    expect(page.locator("#hardware-plan .modules table")).to_be_hidden()

    page.get_by_role("tab", name="Flux").click()
    enter(page, "Size", "1536x1024")
    open_hardware(page)
    expect_as_plan("1536x1024, 28 steps", "--assume-gpus", "2x3090", "--size", "1536x1024")

    choose(page, "Link", "NVLink")
    choose(page, "Planned strategy", "tensor")
    enter(page, "Planned size", "wide")
    expect(page.locator("#hardware-plan")).to_contain_text("Planned size is 'wide'. Write it as")
    enter(page, "Planned size", "768x768")
    enter(page, "Planned steps", "50")
    flags = "--assume-link", "nvlink", "--strategy", "tensor", "--size", "768x768", "--steps", "50"
    expect_as_plan("768x768, 50 steps", "--assume-gpus", "2x3090", *flags)

    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("#hardware-plan .modules summary").click()
    expect(page.locator("#hardware-plan .modules table")).to_contain_text("cuda:0, cuda:1")
    page.wait_for_function("document.documentElement.scrollWidth <= 390")
    choose(page, "Plan for", "This machine")
    expect(page.locator("#hardware-plan")).to_contain_text("Demo Flux")
    expect(page.get_by_label("Link", exact=True)).to_be_hidden()


def test_applied_choices_reach_the_forecast_and_outlast_a_restart(page):
    open_hardware(page)
    expect(page.locator("#hardware-plan")).to_contain_text("guidance strategy is not for FLUX.1")
    for strategy in ("replicas", "stages"):
        page.locator("#hardware-strategy").get_by_text(strategy).click()
        expect(page.locator("#hardware-applied")).to_have_text("")
        apply(page, "Applied.")
        expect(page.locator("#panel .verdict")).to_contain_text(strategy)
        restarted = restore_hardware(
            sources.load({"virtual_gpus": "2"}, {}), lambda _: None, pytest.fail
        )
        # The page starts with stages on virtual GPUs, so that choice needs no storing.
        assert (restarted.hardware.strategy == "replicas") == (strategy == "replicas")


def test_caps_come_back_as_typed_and_a_refusal_replaces_the_applied_line(page):
    line, caps = page.locator("#hardware-applied"), {"GPU 0 (GiB)": "0.006", "GPU 1 (GiB)": "7.3"}
    open_hardware(page)
    press(page, "Memory caps")
    for label, typed in caps.items():
        field(page, label).fill(typed)
    apply(page, "Applied.")
    page.reload()
    open_hardware(page)
    press(page, "Memory caps")
    for label, typed in caps.items():
        expect(field(page, label)).to_have_value(typed)
        field(page, label).fill("0")
    apply(page, "Applied.")

    field(page, "GPU 1 (GiB)").fill("-1")
    apply(page, 'Nothing was changed. GPU 1 has -1 GiB in "Memory caps". Use a number from 0')
    field(page, "GPU 1 (GiB)").fill("0")
    expect(line).to_have_text("")
    press(page, "Pins")
    choose(page, "Text encoder 2", "GPU 1")
    page.locator("#hardware-gpus").get_by_label("GPU 1").uncheck()
    refusal = (
        'Text encoder 2 is pinned to GPU 1, which is not chosen. In "Pins" (--pin), move it to '
        'GPU 0, or add GPU 1 to "GPUs" (--gpus).'
    )
    expect(page.locator("#hardware-plan")).to_have_text(refusal)
    page.locator("#hardware-apply").evaluate("button => button.scrollIntoView({ block: 'end' })")
    apply(page, refusal)
    expect(line).to_be_in_viewport(ratio=0.95)
    expect(line).not_to_contain_text("Applied")


def test_the_banner_is_one_line_until_it_is_opened(page):
    words = page.locator("#banner .demo").get_by_text("a red star on blue")
    assert page.locator("#banner").bounding_box()["height"] < 36
    expect(words).to_be_hidden()
    page.get_by_text("What they can draw").click()
    expect(words).to_be_visible()


def test_fast_arithmetic_is_offered_applied_and_kept_over_a_reload(page, studio):
    open_hardware(page)
    plan = page.locator("#hardware-plan")
    expect(page.get_by_label("Exact")).to_be_checked()
    expect(plan).to_contain_text("(--int8): an estimated")
    page.get_by_label("Fast (int8)").check()
    expect(plan).to_contain_text("rounded to int8 as they load")
    apply(page, "Applied")
    page.reload()
    expect(plan).to_be_visible()  # the page returns to the tab that was open
    page.get_by_role("tab", name="Flux").click()
    enter(page, "Size", "32x32")
    field(page, "Prompt").fill("a red circle")
    (made,) = generate(page, studio, "flux")
    assert read_record(made)["run"]["int8"] is True
    open_hardware(page)
    expect(page.get_by_label("Fast (int8)")).to_be_checked()
    page.get_by_label("Exact").check()
    apply(page, "Applied")
