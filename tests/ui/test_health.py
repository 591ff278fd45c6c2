"""What /health says while jobs cannot go on."""

import errno
import os
from types import SimpleNamespace

from fastapi import FastAPI
from fastapi.testclient import TestClient

from shardstudio.store import Store
from shardstudio_ui.openai_api import routes
from tests import jobs
from tests.jobs import pictures, wait_until

OK, UNAVAILABLE = (200, {"status": "ok"}), (503, {"status": "unavailable"})


def test_a_full_disk_and_a_stop_are_unavailable_and_a_pause_is_not(engines, tmp_path, monkeypatch):
    engine = engines(1, store=Store.open(tmp_path / "data"))
    app = FastAPI()
    app.include_router(routes._server_routes(SimpleNamespace(engine=engine)))

    def health():
        answer = TestClient(app).get("/health")
        return answer.status_code, answer.json()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine.pause(True)
    job = engine.submit(jobs.flux(controls=(), steps=1))
    assert health() == OK
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        engine.pause(False)
        wait_until(lambda: health() == UNAVAILABLE)
    assert len(pictures(job)) == 1
    assert health() == OK
    engine.close()
    assert health() == UNAVAILABLE
