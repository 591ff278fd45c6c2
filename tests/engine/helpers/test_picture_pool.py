"""Heavy picture work: where it runs, how much at once, and what it needs."""

import contextlib
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from shardstudio.engine.helpers import picture_pool
from shardstudio.engine.helpers.picture_pool import LIGHT_PIXELS, PicturePool
from shardstudio.errors import BadInput, StudioError
from shardstudio.imaging.io import views
from shardstudio.imaging.io.reading import read_picture
from shardstudio.imaging.masks import inpainting
from tests import jobs, tiny
from tests.jobs import difference, pictures, wait_until

HEAVY = LIGHT_PIXELS + 1


@pytest.fixture
def pool():
    with contextlib.closing(PicturePool()) as opened:
        yield opened


def test_heavy_work_runs_in_a_helper_that_ends_when_idle(pool, tmp_path):
    first = pool.run(HEAVY, os.getpid)
    assert pool.run(LIGHT_PIXELS, os.getpid) == os.getpid() != first
    with pytest.raises(BadInput, match=r"'gone\.png' cannot be opened"):
        pool.run(HEAVY, views.thumbnail, tmp_path / "gone.png")
    assert pool.run(HEAVY, os.getpid) == first
    psutil.Process(first).kill()
    for helper in pool._helpers:
        helper.idle_seconds = 0.1
    second = pool.run(HEAVY, os.getpid)
    wait_until(lambda: not psutil.pid_exists(second))
    with pytest.raises(StudioError, match="probably for lack of host memory"):
        pool.run(HEAVY, os._exit, 1)


@pytest.mark.parametrize(("megapixels", "at_once"), [(24, 2), (99, 1), (150, 1)])
def test_the_pixels_in_hand_are_bounded(pool, megapixels, at_once):
    inside, may_leave = [], threading.Event()

    def work(number):
        with pool._turn(megapixels * 10**6):
            inside.append(number)
            may_leave.wait(60)

    with ThreadPoolExecutor(4) as threads:
        results = threads.map(work, range(4))
        wait_until(lambda: len(inside) + len(pool._waiting) == 4 and len(inside) >= at_once)
        held = len(inside)
        may_leave.set()
        assert (held, len(list(results))) == (at_once, 4)


def test_a_helper_gives_the_same_pictures(engines, monkeypatch):
    engine = engines()
    requests = jobs.inpaint(feather=3), jobs.flux(controls=(jobs.control(preprocess="canny"),))
    expected = [pictures(engine.submit(request))[0] for request in requests]
    monkeypatch.setattr(picture_pool, "LIGHT_PIXELS", -1)
    made = [pictures(engine.submit(request))[0] for request in requests]
    assert list(map(difference, made, expected)) == [0, 0]
    assert any(helper.is_running for helper in engine.pool._helpers)


@pytest.mark.parametrize(
    ("shape", "size"), [((1, 60_000), None), ((60_000, 3), None), ((2000, 1500), (4096, 16))]
)
def test_a_strip_takes_memory_for_its_own_pixels(shape, size):
    picture, mask = Image.new("RGB", shape, "blue"), Image.new("1", shape)
    mask.paste(1, (0, 0, -(-shape[0] // 2), -(-shape[1] // 2)))
    tracemalloc.start()  # it sees NumPy's arrays, and so the padding
    try:
        canvas = inpainting.canvas(jobs.inpaint(image=picture, mask=mask, size=size), 1024, 8)
        seen, seen_mask = canvas.model_inputs()
        merged = canvas.merged(Image.new("RGB", seen.size, "red"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6
    assert (seen.getcolors(), seen_mask.getextrema()) == (
        [(np.prod(seen.size), (0, 0, 255))],
        (0, 255),
    )
    assert (
        merged.tobytes() == Image.composite(Image.new("RGB", shape, "red"), picture, mask).tobytes()
    )


def test_a_side_past_the_limit_is_refused(tmp_path):
    Image.new("1", (1, 250_001)).save(tmp_path / "strip.png")
    with pytest.raises(BadInput, match="a side of more than 250,000 pixels"):
        read_picture(tmp_path / "strip.png")


def test_waiting_jobs_hold_no_pictures(engines, tmp_path):
    tiny.picture().save(tmp_path / "photo.png")
    engine = engines()
    pictures(engine.submit(jobs.inpaint(image=tmp_path / "photo.png")))
    engine.pause(True)
    job = engine.submit(jobs.inpaint())
    assert all(file.is_relative_to(engine.store.root) for _, file in job.batch.files())
    assert not engine.preparer._kept
