import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.ui.serving import Server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group runs in one process, so its tests share one server and one browser."""
    for item in items:
        if "browser" in item.fixturenames and not item.get_closest_marker("main_job"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        elif "studio" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("studio"))


@pytest.fixture(scope="package")
def studio(tmp_path_factory):
    """A workstation's first run: the owner's LoRAs are in --models-dir."""
    from diffusers import FluxControlNetModel, FluxPipeline
    from safetensors.torch import save_file

    from shardstudio.settings import ASSETS
    from tests import tiny

    folder = tmp_path_factory.mktemp("studio")
    (folder / "models").mkdir()
    shutil.copytree(ASSETS / "demo/flux", folder / "models/my-flux")
    tiny.klein().save_pretrained(folder / "models/my-klein")
    union = FluxControlNetModel.load_config(ASSETS / "demo/controlnet") | {"num_mode": 10}
    FluxControlNetModel.from_config(union).save_pretrained(folder / "models/my-union")
    save_file(
        tiny.lora(FluxPipeline.from_pretrained(ASSETS / "demo/flux")),
        folder / "models/style.safetensors",
    )
    tiny.sam(folder / "sam")
    flags = "--models-dir", folder / "models", "--select-model", folder / "sam"
    tiny.esrgan(folder / "models/upscale_models/4x.pth")
    person, pose = tiny.pose_models(folder).values()
    flags += "--person-model", person, "--pose-model", pose
    with Server(folder, *flags, CUDA_VISIBLE_DEVICES="") as server:
        yield server


@pytest.fixture(scope="package")
def browser():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("No browser was found. Install Chromium, or set CHROMIUM to its path.")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, studio):
    """Fails the test if the page asks any other server for anything, or a script throws."""
    with browser.new_context(viewport={"width": 1440, "height": 900}, has_touch=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on(
            "request",
            lambda r: r.url.startswith((studio.address, "data:", "blob:")) or faults.append(r.url),
        )
        page.goto(studio.address)
        expect(page.locator("#panel .verdict")).to_be_visible()
        yield page
        assert faults == []
