"""Click to select, with a small random Segment Anything in a real helper."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from shardstudio.engine.helpers import small_models
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.helpers.small_models import Selector
from shardstudio.errors import BadInput, ModelError, StudioError
from shardstudio.imaging.masks import outlines
from shardstudio.protocol import Click, Select
from shardstudio.settings import Settings
from shardstudio.worker.service import Channel
from shardstudio.worker.services.small_models import Segmenter
from tests import jobs, tiny

POINT = 40.0, 20.0
STARTING, LOOKING = "Starting Segment Anything", "Looking at the picture"


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    return tiny.sam(tmp_path_factory.mktemp("sam"))


@pytest.fixture
def photo(tmp_path):
    tiny.picture(96, 48).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def selectors(sam):
    with contextlib.ExitStack() as stack:

        def make(model=sam):
            pool = stack.enter_context(contextlib.closing(PicturePool()))
            selector = Selector(Settings(select_model=str(model)), pool)
            return stack.enter_context(contextlib.closing(selector))

        yield make


def clicked(selector, photo, point=POINT):
    """The outlines, and the stages that were reported."""
    updates = []
    return selector.select(photo, point, updates.append), [update.stage for update in updates]


def helper_of(selector):
    return psutil.Process(selector._process.pids[0])


def started(folder):
    segmenter, channel = Segmenter(Select(str(folder))), Channel(print, threading.Event())
    segmenter.start(channel)
    return segmenter, channel


def test_the_model_is_fetched_at_first_use_and_a_second_click_reuses_its_work(
    selectors, sam, hub, photo
):
    hub.add("facebook/sam-vit-base", sam)["pytorch_model.bin"] = b"a pickle"
    selector = selectors(Settings().select_model)
    assert not hub.requests
    first, stages = clicked(selector, photo)
    assert (stages[0], stages[1], stages[-1]) == (STARTING, "Downloading", LOOKING)
    assert "pytorch_model.bin" not in str(hub.requests)
    assert 1 <= len(first) <= 3
    points = np.array([point for outline in first for ring in outline for point in ring])
    assert ((points >= 0) & (points <= (96, 48)) & (points == points.round(1))).all()

    other, stages = clicked(selector, photo, (80, 40))
    assert other != first
    assert not stages
    tiny.picture(96, 48, seed=1).save(photo)  # another picture under the same name
    changed, stages = clicked(selector, photo)
    assert changed != first
    assert stages == [LOOKING]
    tiny.picture(96, 48).save(photo)
    assert clicked(selector, photo) == (first, [])


def test_offline_it_says_what_to_do(selectors, hub, photo):
    hub.down = True
    with pytest.raises(StudioError, match=r"sam-vit-base could not be downloaded.*connection"):
        selectors("sam-base").select(photo, POINT)


def test_the_masks_are_those_of_transformers_own_processor(sam, monkeypatch):
    picture, seen, guess = tiny.picture(96, 48), [], outlines.guess

    def sure(values, *rest):
        seen.append(values)
        return guess(values * 1000, 1.0, *rest[1:])

    monkeypatch.setattr(outlines, "guess", sure)
    segmenter, channel = started(sam)
    segmenter.run(Click(picture, (40.75, 20.75), picture.size), channel)
    processor = transformers.SamProcessor(transformers.SamImageProcessorPil.from_pretrained(sam))
    inputs = processor(images=picture, input_points=[[POINT]], return_tensors="pt")
    with torch.no_grad():
        masks = transformers.SamModel.from_pretrained(sam)(
            pixel_values=inputs["pixel_values"], input_points=inputs["input_points"].float()
        ).pred_masks
    (expected,) = processor.post_process_masks(
        masks, [(32, 64)], inputs["reshaped_input_sizes"], binarize=False
    )
    np.testing.assert_allclose(seen, expected[0], atol=0.01)


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 3), (5000, 2)])
def test_a_picture_of_any_shape_can_be_clicked_up_to_its_corners(sam, size):
    segmenter, channel = started(sam)
    for point in ((0, 0), size):
        assert segmenter.run(Click(tiny.picture(*size), point, size), channel)


def test_a_large_turned_photo_is_read_elsewhere_and_outlined_upright(
    selectors, tmp_path, monkeypatch
):
    upright, exif = tiny.picture(1500, 2100), Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    monkeypatch.setattr(outlines, "read_picture", None)  # in this process alone
    selector = selectors()
    turned = selector.select(tmp_path / "turned.png", (700, 2000))
    assert turned == selector.select(tmp_path / "upright.png", (700, 2000))
    assert max(y for outline in turned for ring in outline for _, y in ring) == 2100


def test_a_bad_click_is_refused_before_the_model_starts(selectors, photo, tmp_path):
    selector = selectors(tmp_path / "no model")
    for point in ((-1, 5), (5, 49), (float("nan"), 5)):
        with pytest.raises(BadInput, match="outside the picture"):
            selector.select(photo, point)
    with pytest.raises(BadInput, match="cannot be opened"):
        selector.select(tmp_path / "gone.png", POINT)
    photo.write_text("words")
    with pytest.raises(BadInput, match="not a picture"):
        selector.select(photo, POINT)


def test_a_wrong_model_is_refused_each_time_until_it_is_mended(selectors, sam, photo, tmp_path):
    folder = tmp_path / "mine"
    tiny.vae().save_pretrained(folder)
    selector = selectors(folder)
    for _ in range(2):
        with pytest.raises(BadInput, match=r"not a Segment Anything.*--select-model sam-base"):
            selector.select(photo, POINT)
    shutil.copytree(sam, folder, dirs_exist_ok=True)
    assert selector.select(photo, POINT)


@pytest.mark.parametrize("replacement", [{}, {"mask_decoder.iou_token.weight": torch.ones(2, 2)}])
def test_a_weight_that_is_missing_or_misshapen_is_not_made_up(sam, tmp_path, replacement):
    shutil.copytree(sam, tmp_path / "mine")
    weights = load_file(sam / "model.safetensors", backend="pread")
    del weights["mask_decoder.iou_token.weight"]
    save_file(weights | replacement, tmp_path / "mine/model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"mask_decoder\.iou_token\.weight is missing or of"):
        started(tmp_path / "mine")


def test_a_helper_that_is_killed_costs_no_click(selectors, photo):
    selector, victims = selectors(), []

    def kill_once(update):
        if update.stage.startswith("Loading") and not victims:
            victims.append(helper_of(selector))
            victims[0].kill()

    expected = selector.select(photo, POINT, kill_once)
    assert helper_of(selector) != victims[0]
    helper_of(selector).kill()
    assert selector.select(photo, POINT) == expected


def test_the_helper_ends_at_unload_when_idle_and_at_shutdown(engines, sam, photo, monkeypatch):
    engine = engines(settings={"select_model": str(sam)})
    selector = engine.selector
    expected = selector.select(photo, POINT)
    helper = helper_of(selector)
    engine.unload()
    assert not helper.is_running()

    assert selector.select(photo, POINT) == expected
    helper = helper_of(selector)
    with monkeypatch.context() as patch:
        patch.setattr(selector, "idle_seconds", 0)
        selector.select(photo, POINT)
    jobs.wait_until(lambda: not helper.is_running())

    assert selector.select(photo, POINT) == expected
    helper = helper_of(selector)
    engine.close()
    assert not helper.is_running()
    with pytest.raises(StudioError, match="server is stopping"):
        selector.select(photo, POINT)


def test_an_unload_during_a_click_is_not_undone_by_that_click(selectors, photo):
    selector = selectors()
    with pytest.raises(StudioError, match="unloaded meanwhile"):
        selector.select(photo, POINT, lambda update: selector.unload())
    assert selector._process is None


def test_clicks_beyond_the_limit_are_refused_at_once(selectors, photo):
    selector, go_on, arrivals = selectors(), threading.Event(), threading.Semaphore(0)

    def hold(update):
        arrivals.release()
        go_on.wait(60)

    with ThreadPoolExecutor(small_models.MAX_CLICKS) as threads:
        clicks = []
        for _ in range(small_models.MAX_CLICKS):
            clicks.append(threads.submit(selector.select, photo, POINT, hold))
            assert arrivals.acquire(timeout=60)
        with pytest.raises(StudioError, match="4 clicks are being answered"):
            selector.select(photo, POINT)
        go_on.set()
    assert [click.result() for click in clicks] == [selector.select(photo, POINT)] * 4
