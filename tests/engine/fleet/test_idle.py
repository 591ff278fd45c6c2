"""--unload-after, and the plan that follows an unload."""

import time

import psutil

from shardstudio import readings
from shardstudio.engine.fleet import idle
from shardstudio.machine.monitor import Reading
from tests import jobs
from tests.engine.queue.test_faults import pids
from tests.jobs import difference, pictures, wait_until


def test_idle_models_are_unloaded_and_the_next_plan_takes_what_is_free(engines, monkeypatch):
    engine = engines(settings={"unload_after": 0})
    job = engine.submit(jobs.flux(count=3))
    workers = wait_until(lambda: job.running and pids(engine))
    first = job.placed.deployment
    before = pictures(job)
    assert job.placed.deployment is first  # so not between two pictures
    wait_until(lambda: not engine.fleet.deployments)
    assert not any(map(psutil.pid_exists, workers))

    # Another program takes all of each card but this, which is too little for the old plan.
    free_bytes = int(0.8 * max(gpu.needed_bytes for gpu in first.plan.gpus))
    monkeypatch.setattr(readings.monitor, "read", lambda uuid: Reading(free_bytes))
    after = pictures(job := engine.submit(jobs.flux()))
    assert max(gpu.needed_bytes for gpu in job.placed.plan.gpus) <= free_bytes
    assert difference(after[0], before[0]) <= 1


def test_each_job_restarts_the_wait_and_a_paused_queue_counts_as_idle(engines, monkeypatch):
    class Clock:
        ahead = 0

        @classmethod
        def monotonic(cls):
            return time.monotonic() + cls.ahead

    def is_loaded_after(seconds):
        Clock.ahead += seconds
        time.sleep(10 * idle._POLL_SECONDS)
        return any(loaded.usable for loaded in engine.fleet.deployments)

    monkeypatch.setattr(idle, "time", Clock)
    monkeypatch.setattr(idle, "_POLL_SECONDS", 0.01)
    engine = engines(settings={"unload_after": 1000})
    for _ in range(2):
        pictures(engine.submit(jobs.flux()))
        assert is_loaded_after(600)
    engine.pause(True)
    waiting = engine.submit(jobs.flux())
    wait_until(lambda: not is_loaded_after(600))
    engine.pause(False)
    assert difference(pictures(waiting)[0], jobs.usual()) <= 1
