"""Jobs outlast their server, with all that they read."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from shardstudio.errors import BadInput, StudioError
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.requests.batches import Batch, Sweep
from shardstudio.requests.tasks import Lora
from shardstudio.settings import ASSETS
from shardstudio.store import OWNER, Store, inputs
from shardstudio.store import jobs as stored_jobs
from shardstudio.store.jobs import Result
from tests import jobs, tiny
from tests.jobs import difference, pictures, pixels, wait_until

STORED = Path(__file__).parent / "stored"


def ended(engine, job_id):
    return wait_until(lambda: (row := engine.row(job_id, OWNER)).ended and row)


def test_a_job_goes_on_from_its_own_copies_after_a_restart_in_a_moved_folder(
    engines, models, tmp_path
):
    photo, lora = tmp_path / "photo.png", tmp_path / "style.safetensors"
    tiny.picture().save(photo)
    shutil.copyfile(models / "inpaint-lora-1.safetensors", lora)
    request = jobs.inpaint(image=photo, loras=(Lora(str(lora)),), seed=None, count=2)
    engine = engines(store=Store.open(tmp_path / "before"))
    engine.pause(True)
    cancelled, last, first = (engine.submit(request) for _ in range(3))
    engine.cancel(cancelled)
    engine.to_front(first)
    engine.close()
    assert "goes on when it starts again" in jobs.ending(last).message
    tiny.picture(seed=9).save(photo)
    lora.unlink()

    engine = engines(store=Store.open((tmp_path / "before").rename(tmp_path / "after")))
    assert (engine.paused, [job.id for job in engine.jobs()]) == (True, [first.id, last.id])
    resumed = engine.jobs()
    engine.pause(False)
    made, _ = map(pictures, resumed)
    same = Lora("inpaint-lora-1.safetensors")
    expected = engine.submit(jobs.inpaint(loras=(same,), seed=first.batch.request.seed, count=2))
    assert list(map(difference, made, pictures(expected))) == [0, 0]
    assert not list((engine.store.root / "loras").iterdir())


def test_a_kill_while_saving_neither_loses_nor_doubles_a_picture(engines, tmp_path):
    data = tmp_path / "data"
    engine = engines(store=Store.open(data))
    engine.pause(True)
    job, store = engine.submit(jobs.flux(count=3)), engine.store
    shutil.copyfile(STORED / "inputs-v1.png", store.draft(job.id, 0, data))  # stored, not renamed
    store.jobs.add_result(job.id, Result(0, "first.png", 0))
    store.draft(job.id, 1, data).write_bytes(b"cut short")
    (foreign := store.draft("0123", 1, data)).touch()  # of a `generate` that still runs
    store.jobs.paused = False
    engine.close()
    engine = engines(store=Store.open(data))
    assert (ended(engine, job.id).state, ended(engine, job.id).made) == ("done", 3)
    assert (data / "first.png").read_bytes() == (STORED / "inputs-v1.png").read_bytes()
    assert sorted(read_record(path)["seed"] for path in data.glob("2*.png")) == [1, 2]
    assert list(data.glob(".*.part")) == [foreign]


def test_a_job_whose_model_is_gone_fails_and_can_be_tried_again(engines, models, tmp_path):
    model = shutil.copytree(models / "inpaint", tmp_path / "model")
    engine = engines(store=Store.open(tmp_path / "data"))
    engine.pause(True)
    job = engine.submit(Batch(jobs.inpaint(model=str(model)), sweeps=(Sweep("steps", (2, 3)),)))
    engine.close()
    model.rename(tmp_path / "away")
    engine = engines(store=Store.open(tmp_path / "data"))
    assert ended(engine, job.id).state == "failed"
    (tmp_path / "away").rename(model)
    engine.pause(False)
    assert len(pictures(engine.retry(job.id, OWNER))) == 3  # with the grid


def test_the_stored_sample_of_version_1_is_finished(engines, tmp_path):
    data = shutil.copytree(STORED / "v1", tmp_path / "data")
    (data / "store").rename(data / ".store")
    with contextlib.closing(sqlite3.connect(data / ".store/store.db")) as connection:
        connection.executescript((data / "store.sql").read_text())
    engine = engines(settings={"demo": True}, store=Store.open(data))
    [job] = engine.jobs()
    assert (engine.paused, engine.store.notices, list(job.pending)) == (True, [], [1, 2, 3])
    engine.pause(False)
    assert len(pictures(job)) == 5  # with a grid for each source
    records = [read_record(path) for path in sorted(data.glob("*-00?-*.png"))]
    assert [(r["steps"], r["seed"], r["prompt"]) for r in records] == [
        (2, 7, "red"),
        (3, 7, "red"),
    ] * 2
    assert (
        difference(*(pixels(data / f"{n}-7.png") for n in ("a-inpaint-000", "b-inpaint-002"))) <= 1
    )
    engine.store.history.read_folder(OWNER)
    assert engine.store.history.find(OWNER, "a-inpaint-000-7.png").starred


def test_a_second_server_on_one_folder_takes_none_of_its_jobs(engines, tmp_path):
    first = engines(store=Store.open(tmp_path / "data"))
    first.pause(True)
    first.submit(jobs.flux())
    second = engines(store=Store.open(tmp_path / "data"))
    assert second.jobs() == []
    assert "Another Shard Studio uses this --data-dir" in second.store.notices[0]
    pictures(second.submit(jobs.flux()))
    assert len(list((tmp_path / "data").glob("*.png"))) == 1


def test_a_newer_store_is_refused_and_left_as_it_is(tmp_path):
    Store.open(tmp_path).close()
    database = tmp_path / ".store/store.db"
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = database.read_bytes()
    for _ in range(2):  # the refusal also gives the lock back
        with pytest.raises(BadInput, match="newer Shard Studio"):
            Store.open(tmp_path)
    assert database.read_bytes() == before


def test_a_full_database_still_tells_how_a_job_ended(engines, tmp_path):
    engine = engines(store=Store.open(tmp_path / "data"))
    engine.pause(True)
    job = engine.submit(jobs.flux())
    engine.store._database.run("PRAGMA query_only = ON")
    with pytest.raises(StudioError, match="database in --data-dir failed"):
        engine.submit(jobs.flux())
    engine.cancel(job)
    assert [summary.state for summary in engine.summaries(OWNER, 9)] == ["cancelled"]


def test_inputs_are_pruned_by_age_and_size_unless_a_job_needs_them(tmp_path, monkeypatch):
    kept = inputs.Inputs(tmp_path / "inputs")

    def take(visitor, name, days, is_held=False):
        (tmp_path / name).write_bytes(name.encode() * 100)
        copy = kept.take(visitor, tmp_path / name)
        if not is_held:
            kept.release([copy])
        used = copy.stat().st_mtime - days * 86400
        os.utime(copy.parent, (used, used))
        return copy

    monkeypatch.setattr(inputs, "KEPT_BYTES", 350)
    copies = {
        "needed": take(OWNER, "a", 99, is_held=True),
        "new": take("v", "b", 1),
        "over its visitor's share": take("v", "c", 2),
        "the owner's": take(OWNER, "d", 3),
        "the owner's too": take(OWNER, "e", 4),
        "over the total": take(OWNER, "f", 5),
    }
    kept.prune(OWNER, 150)
    assert [why for why, copy in copies.items() if not copy.exists()] == [
        "over its visitor's share",
        "over the total",
    ]
    monkeypatch.setattr(inputs, "KEPT_DAYS", 3.5)
    kept.prune(OWNER, 150)
    assert sorted(path.name for path in tmp_path.glob("inputs/*/*/*")) == ["a", "b", "d"]
    digest = copies["new"].parent.name
    assert [kept.find(name, digest) for name in ("v", OWNER)] == [copies["new"], None]
    assert kept.find(OWNER, f"../v/{digest}") is None


def test_an_old_job_is_forgotten_and_its_pictures_stay(engines, tmp_path, monkeypatch):
    engine = engines(store=Store.open(tmp_path / "data"))
    pictures(engine.submit(jobs.flux()))
    engine.pause(True)
    waiting = engine.submit(jobs.flux())
    monkeypatch.setattr(stored_jobs, "KEPT_DAYS", -1)
    engine.store.jobs.forget_old()
    assert [summary.row.id for summary in engine.summaries(OWNER, 9)] == [waiting.id]
    assert len(list((tmp_path / "data").glob("*.png"))) == 1


@pytest.mark.parametrize("has_links", [True, False])
def test_shared_inputs_outlast_the_visitors_own_and_are_no_one_elses(
    tmp_path, monkeypatch, has_links
):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    stored, scene = inputs.Inputs(tmp_path), ASSETS / "examples/scene.png"
    own, others = stored.take("a", scene), stored.take("b", ASSETS / "examples/shapes.png")
    for _ in range(2):
        stored.share("a", "owner")
    own.unlink()
    assert stored.find("owner", own.parent.name).read_bytes() == scene.read_bytes()
    assert stored.find("owner", others.parent.name) is None
