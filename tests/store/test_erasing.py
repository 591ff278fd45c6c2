"""Delete removes all that belongs to one picture alone. The pictures are saved without a worker."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from starlette.requests import Request

from shardstudio.engine.queue.job import Job
from shardstudio.errors import BadInput
from shardstudio.events import Cancelled, Done
from shardstudio.imaging.io.writing import write_draft
from shardstudio.imaging.masks import painting
from shardstudio.pipelines.records import request_records
from shardstudio.requests.batches import Batch
from shardstudio.store import OWNER, Store
from shardstudio.store.erasing import Kept
from shardstudio.store.inputs import digest_of
from shardstudio_ui.server.access import Access, Caller
from shardstudio_ui.server.account import Account
from tests import jobs, tiny
from tests.jobs import wait_until


@pytest.fixture
def engine(engines, tmp_path):
    engine = engines(store=Store.open(tmp_path / "data"))
    engine.pause(True)
    return engine


@pytest.fixture
def photos(tmp_path):
    paths = [tmp_path / f"photo{name}.png" for name in ("zero", "one")]
    for seed, path in enumerate(paths):
        tiny.picture(seed=seed).save(path)
    return paths


def save(engine, job: Job, index):
    store, position = engine.store, job.batch.position(index)
    request = job.batch.variant(position.variant)
    record = request_records.record_of(request, request.prompts[position.prompt], 0, (32, 32), str)
    record["inputs"] = {"image": request.image.parent.name, "mask": request.mask.parent.name}
    write_draft(tiny.picture(seed=5), store.draft(job.id, index, job.folder), record)
    path = store.publish(job.id, index, 0, job.folder / f"{request.image.stem}-{index}.png")
    store.history.add(job.visitor, path)
    for shown in (path, request.image):
        store.thumbnails.keep(shown, f"thumbnail of {shown.name}".encode())
    return path.name


def made(engine, request, visitor=OWNER):
    job = engine.submit(request, visitor)
    names = [save(engine, job, index) for index in range(job.batch.pictures)]
    engine._scheduler.decide(job, Done())
    return names


def traces(engine, *secrets):
    """The files of --data-dir that hold a text or a file's bytes, or are named after a text."""
    wanted = [s.read_bytes() if isinstance(s, Path) else s.encode() for s in secrets]
    found = []
    for file in filter(Path.is_file, engine.store.root.parent.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            if any(secret in file.name.encode() + file.read_bytes() for secret in wanted):
                found.append(file.name)
    return found


def test_nothing_is_left_of_a_picture_and_a_shared_input_goes_with_the_last(engine, photos):
    prompt = "zebrasecret " * 300  # it overflows a page of the database
    [first] = made(engine, jobs.inpaint(image=photos[0], prompts=(prompt,)))
    [second] = made(engine, jobs.inpaint(image=photos[0], prompts=("othersecret",)))
    sent_on = engine.store.inputs.take(OWNER, engine.store.history.path(OWNER, first))
    engine.store.inputs.release([sent_on])
    assert len(traces(engine, "zebrasecret")) >= 3
    engine.store.eraser.delete(OWNER, first)
    assert traces(engine, "zebrasecret") == []
    assert [summary.row.prompt for summary in engine.summaries(OWNER, 9)] == ["othersecret"]
    [third] = made(engine, jobs.inpaint(image=photos[0]))
    engine.store._database.run("DELETE FROM jobs")  # as after seven days
    engine.store.eraser.delete(OWNER, second)
    assert traces(engine, photos[0]) == [photos[0].name]
    engine.store.eraser.delete(OWNER, third)
    assert traces(engine, photos[0], "photozero", "othersecret") == []
    assert list(engine.store.root.glob("inputs/*/*")) == []


def test_a_batch_loses_the_prompt_and_the_photo_that_only_deleted_pictures_had(engine, photos):
    request = jobs.inpaint(image=photos[0], prompts=("zebrasecret", "a dog"))
    names = made(engine, Batch(request, tuple({"image": photo} for photo in photos)))
    for name in names[:2]:
        engine.store.eraser.delete(OWNER, name)
    assert traces(engine, photos[0], "photozero") == []
    assert traces(engine, "zebrasecret")
    engine.store.eraser.delete(OWNER, names[2])
    assert traces(engine, "zebrasecret") == []
    [summary] = engine.summaries(OWNER, 9)
    assert (summary.row.prompt, summary.row.last_name) == ("a dog", names[3])
    assert engine.store.jobs.spec(summary.row.id).batch.variant(1).image.read_bytes() == (
        photos[1].read_bytes()
    )


def test_an_open_job_keeps_what_it_needs_until_it_ends(engine, photos):
    job = engine.submit(jobs.inpaint(image=photos[0], prompts=("zebrasecret",), count=2))
    engine.store.eraser.delete(OWNER, save(engine, job, 0))
    assert job.batch.request.image.exists()
    assert [result.picture for result in engine.store.jobs.results(job.id)] == [0]  # not made again
    engine._scheduler.decide(job, Cancelled())
    wait_until(lambda: not job.batch.request.image.exists())  # reading it would keep it on Windows
    wait_until(lambda: not traces(engine, "zebrasecret", photos[0]))


def test_what_a_waiting_job_a_page_or_another_visitor_has_stays(engine, photos):
    made(engine, jobs.inpaint(image=photos[1]), "visitor")
    waiting = engine.submit(jobs.inpaint(image=photos[0]))
    eraser, inputs, digest = engine.store.eraser, engine.store.inputs, digest_of(photos[1])
    for visitor, page in ((OWNER, "first"), (OWNER, "second"), ("visitor", "third")):
        eraser.page_has(visitor, page, {digest})
    kept = eraser.delete(OWNER, *made(engine, jobs.inpaint(image=photos[0])))
    assert kept == Kept(by_page=False, by_job=True)
    assert eraser.delete(OWNER, *made(engine, jobs.inpaint(image=photos[1]))).by_page
    assert all(file.exists() for _, file in waiting.batch.files())
    eraser.page_has(OWNER, "first", set())
    assert inputs.find(OWNER, digest)
    eraser.page_has(OWNER, "second", set())
    assert not inputs.find(OWNER, digest)
    assert inputs.find("visitor", digest)


def test_a_closed_page_spares_nothing_new_and_the_rest_only_for_a_reload(engine, photos):
    eraser, digests = engine.store.eraser, {digest_of(photo) for photo in photos}
    [first], [second] = (made(engine, jobs.inpaint(image=photo)) for photo in photos)
    eraser.page_has(OWNER, "page", digests)
    eraser.delete(OWNER, first)
    eraser.page_closed("page")
    assert eraser.delete(OWNER, second) == Kept(by_page=False, by_job=False)
    eraser.prune()
    assert traces(engine, *photos) == [photos[0].name]
    eraser.page_has(OWNER, "reloaded", digests)
    eraser.prune(after_seconds=0)
    assert traces(engine, *photos) == [photos[0].name]
    eraser.page_closed("reloaded")
    eraser.prune(after_seconds=0)
    assert traces(engine, *photos) == []


def test_a_cancelled_try_keeps_the_photo_until_its_visitor_removes_it(engine, photos):
    request = jobs.inpaint(image=photos[0], prompts=("zebrasecret",))
    tried = engine.submit(request)
    with pytest.raises(BadInput, match="Cancel it first"):
        engine.remove(tried.id, OWNER)
    engine.cancel(tried)
    [name] = made(engine, request)
    with pytest.raises(BadInput, match="has pictures"):
        engine.remove(engine.summaries(OWNER, 1)[0].row.id, OWNER)
    assert [row.id for row in engine.store.jobs.without_pictures(OWNER, 9)] == [tried.id]
    assert engine.store.eraser.delete(OWNER, name).by_job
    with pytest.raises(BadInput, match="no job with that id"):
        engine.remove(tried.id, "visitor")
    assert engine.remove(tried.id, OWNER) == Kept(by_page=False, by_job=False)
    assert traces(engine, "zebrasecret", photos[0], "photozero") == []


def test_a_mask_file_that_was_painted_over_goes_too(engine, photos, tmp_path):
    inputs, digest = engine.store.inputs, digest_of(photos[1])
    inputs.release([uploaded := inputs.take(OWNER, photos[1])])
    strokes = [
        painting.MaskFile(tool="file", digest=digest, name=uploaded.name),
        painting.Brush(tool="brush", points=[(5, 5)], size=8),
    ]
    painted = painting.Painting(tiny.picture().size, strokes, {digest: uploaded})
    painting.write_mask(painted, mask := tmp_path / "painted.png")
    [name] = made(engine, jobs.inpaint(image=photos[0], mask=mask))
    engine.store._database.run("DELETE FROM jobs")  # as after seven days
    engine.store.eraser.delete(OWNER, name)
    assert list(engine.store.root.glob("inputs/*/*")) == []


def test_what_a_form_spared_goes_at_a_logout_after_a_restart(engine, photos, tmp_path):
    [name], digest = made(engine, jobs.inpaint(image=photos[0])), digest_of(photos[0])
    engine.store.eraser.page_has(OWNER, "page", {digest})
    assert engine.store.eraser.delete(OWNER, name).by_page
    engine.close()
    with contextlib.closing(Store.open(tmp_path / "data")) as store:
        account = Account(Access(False, ("team", "password"), None, False, b""), store)
        assert store.inputs.find(OWNER, digest)
        request = Request({"type": "http", "path": "/logout", "headers": []})
        with ThreadPoolExecutor(1) as pool:  # a browser test may have a loop in this thread
            pool.submit(asyncio.run, account.answer(request, Caller("", OWNER))).result()
        assert [*store.root.glob("inputs/*/*"), *store.root.glob("deleted/*/*")] == []
