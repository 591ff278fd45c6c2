"""Power cuts, full disks, read-only folders, and the quota on visitors' results."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardstudio import drafts
from shardstudio.errors import BadInput, StudioError
from shardstudio.settings import ASSETS, Limits
from shardstudio.store import OWNER, Store
from shardstudio.store.inputs import Inputs
from tests import jobs
from tests.jobs import pictures, wait_until

SCENE = ASSETS / "examples/scene.png"


@pytest.fixture
def paused(engines, tmp_path):
    def start(**settings):
        engine = engines(1, store=Store.open(tmp_path / "data"), settings=settings)
        engine.pause(True)
        return engine

    return start


@pytest.mark.posix
def test_a_file_is_synced_before_it_gets_its_name_and_its_folders_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "new/file", []
    monkeypatch.setattr(os, "fsync", lambda d: synced.append((os.fstat(d).st_ino, path.exists())))
    with drafts.replacing(path) as draft:
        draft.write_text("old")
    inodes = [p.stat().st_ino for p in (tmp_path, path, path.parent)]
    assert synced == list(zip(inodes, (False, False, True), strict=True))
    with pytest.raises(ZeroDivisionError), drafts.replacing(path) as draft:
        draft.write_text(str(1 / 0))
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_an_accepted_job_is_on_the_disk_with_all_that_it_reads(paused, monkeypatch):
    engine, synced = paused(), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    spec = engine.submit(jobs.inpaint(loras=("inpaint-lora-1.safetensors",))).spec
    files = [*(file for _, file in spec.batch.files()), *spec.lora_copies.values()]
    assert len(files) == 3
    depth = 0 if sys.platform == "win32" else 2  # Windows syncs no folder
    assert {p.stat().st_ino for file in files for p in (file, *file.parents[:depth])} <= synced
    assert engine.store._database.run("PRAGMA synchronous")[0][0] == 2  # FULL


@pytest.mark.parametrize("left", [lambda data: b"", lambda data: bytes(len(data))])
def test_a_spoilt_input_is_not_found_and_the_next_upload_mends_it(tmp_path, left):
    inputs = Inputs(tmp_path / "inputs")
    copies = [inputs.take(OWNER, file) for file in (SCENE, shutil.copy(SCENE, tmp_path / "a.png"))]
    for copy in copies:
        copy.write_bytes(left(SCENE.read_bytes()))
    inputs = Inputs(tmp_path / "inputs")
    assert inputs.find(OWNER, copies[0].parent.name) is None
    inputs.take(OWNER, SCENE)
    assert {copy.read_bytes() for copy in copies} == {SCENE.read_bytes()}


def test_an_emptied_database_is_reported_and_a_new_one_is_not(tmp_path):
    (store := Store.open(tmp_path)).close()
    assert store.notices == []
    (tmp_path / ".store/store.db").write_bytes(b"")
    (tmp_path / ".store/store.db-wal").write_bytes(b"the last commits")
    (store := Store.open(tmp_path)).close()
    assert "The database was damaged" in store.notices[0]
    assert [log.read_bytes() for log in store.root.glob("*-damaged-*-wal")] == [b"the last commits"]


def test_a_database_that_is_cut_short_is_reported(tmp_path):
    for size_bytes in (1, 16, 99, 512, 4096):  # SQLite takes a file of one byte for an empty one
        Store.open(folder := tmp_path / str(size_bytes)).close()
        os.truncate(folder / ".store/store.db", size_bytes)
        (store := Store.open(folder)).close()
        assert "The database was damaged" in "".join(store.notices), size_bytes


def test_a_job_cancelled_on_a_full_disk_stays_cancelled(paused, monkeypatch):
    engine = paused()
    cancelled, kept = engine.submit(jobs.flux()), engine.submit(jobs.flux())
    engine.store._database.run("PRAGMA query_only = ON")
    engine.cancel(cancelled)

    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "touch", read_only)
        with pytest.raises(StudioError, match="could not be cancelled"):
            engine.cancel(kept)
    engine.close()
    engine = paused()
    assert [job.id for job in engine.jobs()] == [kept.id]
    assert engine.row(cancelled.id, OWNER).state == "cancelled"
    engine.retry(cancelled.id, OWNER)
    engine.close()
    assert [job.id for job in paused().jobs()] == [kept.id, cancelled.id]


def test_a_folder_that_takes_no_picture_holds_the_queue(paused, tmp_path, monkeypatch):
    engine, sync = paused(), os.fsync
    queued = [engine.submit(jobs.flux(controls=(), steps=1, seed=seed)) for seed in range(4)]
    fault = SimpleNamespace(number=errno.ENOSPC)

    def refusing(descriptor):
        if fault.number:
            raise OSError(fault.number, os.strerror(fault.number))
        sync(descriptor)

    def all_wait_for(cause):
        told = [s for s in engine.summaries(OWNER, 9) if s.state == "waiting"]
        return sum(cause in getattr(s.progress, "stage", "") for s in told) == len(queued)

    monkeypatch.setattr(os, "fsync", refusing)
    engine.pause(False)
    wait_until(lambda: all_wait_for("No space left on device"))
    engine.cancel(queued.pop(0))
    fault.number = errno.EROFS
    wait_until(lambda: all_wait_for("Read-only file system"))
    engine.store._database.run("PRAGMA query_only = ON")
    fault.number = None
    wait_until(lambda: all_wait_for("The database in --data-dir failed"))
    engine.store._database.run("PRAGMA query_only = OFF")
    assert [len(pictures(job)) for job in queued] == [1, 1, 1]
    assert len([path for path in (tmp_path / "data").iterdir() if path.is_file()]) == 3


def test_visitors_results_have_a_quota_that_a_new_cookie_does_not_renew(paused, monkeypatch):
    engine = paused(limits=Limits(max_visitor_results=100_000, max_shared_results=200_000))
    request = jobs.flux(controls=(), size=(64, 64))  # estimated at 8 kB

    def fill(visitor, size_bytes):
        (folder := engine.store.history.folder(visitor)).mkdir(parents=True, exist_ok=True)
        (folder / "a.png").write_bytes(bytes(size_bytes))
        return folder / "a.png"

    with pytest.raises(BadInput, match="your pictures would pass their limit"):
        engine.submit(jobs.flux(controls=(), size=(64, 64), count=13), "one")
    first = fill("one", 90_000)
    waiting = engine.submit(request, "one")
    with pytest.raises(BadInput, match="--max-visitor-results"):
        engine.submit(request, "one")
    engine.cancel(waiting)
    second = fill("two", 105_000)
    for ask in (lambda: engine.submit(request, "new"), lambda: engine.retry(waiting.id, "one")):
        with pytest.raises(BadInput, match="--max-shared-results"):
            ask()
    engine.submit(request)
    assert first.exists()
    second.unlink()
    engine.submit(request, "new")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9))
    with pytest.raises(BadInput, match="disk is nearly full"):
        engine.submit(request, "newer")


@pytest.mark.posix
def test_the_stored_jobs_are_there_after_a_start_on_a_full_disk(paused, tmp_path):
    (engine := paused()).submit(jobs.flux())
    engine.close()
    script = """
import pathlib, resource, sys
from shardstudio.store import Store
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # no file may grow
store = Store.open(pathlib.Path(sys.argv[1]))
print(store.notices, len(store.jobs.open()))
"""
    command = [sys.executable, "-c", script, tmp_path / "data"]
    assert subprocess.check_output(command, cwd=ASSETS.parent, text=True) == "[] 1\n"
