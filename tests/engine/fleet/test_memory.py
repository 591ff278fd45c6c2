"""Limits, caches, and running out."""

import re
from dataclasses import dataclass, replace

import psutil
import pytest
import torch

from shardstudio.checkpoints import Selection, describe, synthetic
from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.processes import WorkerFailed, use_expandable_segments
from shardstudio.engine.status import Watcher
from shardstudio.errors import BadInput, CollectivesFailed, DoesNotFit
from shardstudio.events import Done, Notice
from shardstudio.machine import ram
from shardstudio.planning import Host, Workload, assumed
from shardstudio.protocol import Draw
from shardstudio.settings import Hardware
from shardstudio.units import MIB
from shardstudio.worker.main import failure_of
from tests import jobs
from tests.engine.queue.test_faults import assert_still_works
from tests.engine.test_pictures import pids
from tests.jobs import ending, pictures, wait_until
from tests.planning import counting, rigs

RETRY = Notice("GPU 0 ran out of memory. Trying again with more headroom.")


@dataclass(frozen=True)
class LyingHost(Host):
    lie_bytes: int = 0

    def reserve_bytes(self, hardware):
        return -self.lie_bytes


def lying_engine(engines, share):
    """One card with only a share of the room needed, though the planner is told it has all."""
    stack = describe(Selection("demo-inpaint"))
    gpu = (
        profiles.planner(stack, Workload(64, 64), assumed([2**28], "vgpu"), Hardware())
        .plan()
        .gpus[0]
    )
    real = int(gpu.peak_bytes * share)
    host = LyingHost(**vars(assumed([real], "vgpu")), lie_bytes=gpu.peak_bytes - real + 2**16)
    return engines(host=host)


def test_out_of_memory_is_retried_and_remembered_until_unload_or_new_hardware(engines):
    engine = lying_engine(engines, 0.94)

    def runs_out():
        events = list(engine.submit(jobs.inpaint(model="demo-inpaint")).events())
        assert isinstance(events[-1], Done)
        assert any("until you unload" in getattr(event, "text", "") for event in events)
        return RETRY in events

    assert runs_out()
    workers = pids(engine)
    engine.set_hardware(replace(engine.hardware))
    assert (runs_out(), pids(engine)) == (False, workers)
    engine.unload()
    assert runs_out()
    engine.set_hardware(replace(engine.hardware, prefer="throughput"))
    assert runs_out()


def test_out_of_memory_twice_names_the_card(engines):
    engine = lying_engine(engines, 0.5)
    message = ending(engine.submit(jobs.inpaint(model="demo-inpaint"))).message
    assert "GPU 0 ran out of memory twice" in message
    assert_still_works(engine)


def caused_by(cause, error):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        caused_by(RuntimeError("Last error:\nCuda failure 2 'out of memory'"), CollectivesFailed()),
        caused_by(RuntimeError("Failed to CUDA calloc 6291456 bytes"), CollectivesFailed()),
        caused_by(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), BadInput("made for another model")),
    ],
)
def test_the_libraries_own_errors_are_out_of_memory_too(error):
    failure = failure_of(error, [2, 3])
    assert (failure.kind, failure.cards) == ("memory", (2, 3))


def test_other_errors_are_not():
    assert failure_of(BadInput("out of memory.png cannot be read"), [0]).kind == "input"
    assert failure_of(RuntimeError("CUDA error: an illegal memory access"), [0]).kind == "fault"
    assert failure_of(torch.OutOfMemoryError("CUDA out of memory. GPU 3"), [2, 3]).cards == (3,)


def test_a_card_too_full_for_a_context_is_out_of_memory(engines, in_workers, tmp_path):
    in_workers(
        "import pathlib\n"
        "from shardstudio.runtime import devices\n"
        f"mark = pathlib.Path({str(tmp_path / 'mark')!r})\n"
        "def full(*args, activate=devices.activate, **k):\n"
        "    if not mark.exists():\n"
        "        mark.touch()\n"
        "        raise RuntimeError('CUDA error: out of memory')\n"
        "    activate(*args, **k)\n"
        "devices.activate = full\n"
    )
    events = list(engines(host=assumed([2**28], "cpu")).submit(jobs.flux()).events())
    assert (RETRY in events, type(events[-1])) == (True, Done)


def test_a_cap_is_a_limit_whatever_the_plan_said(engines):
    engine = engines(1, cap={0: 2 * MIB})
    pictures(job := engine.submit(jobs.flux()))
    unplanned = Draw(replace(engine.preparer.resolve(job, 0).inputs, size=(256, 256)), "a cat", 0)
    with pytest.raises(WorkerFailed) as refusal:
        engine.fleet.deployments[0].groups[0].run(unplanned)
    assert refusal.value.failure.kind == "memory"


def test_a_pipeline_keeps_its_cache_alone_and_gives_it_back_beside_another(engines):
    engine = engines(1, cap={0: 8 * MIB})
    watcher = Watcher(engine)
    pictures(engine.submit(jobs.flux(size=(64, 64))))
    gpu = watcher.status().gpus[0]
    assert gpu.cached_bytes > 100_000 > gpu.working_bytes
    for request in (jobs.inpaint(), jobs.flux(size=(64, 64))):
        pictures(engine.submit(request))
        wait_until(lambda: watcher.status().gpus[0].cached_bytes == 0)
    limits = [loaded._share.limit_bytes[0] for loaded in engine.fleet.deployments]
    assert (len(limits), sum(limits)) == (2, pytest.approx(8 * MIB, abs=2))
    watcher.close()


def test_a_second_pipeline_replaces_the_first_when_the_host_has_room_for_one(engines, monkeypatch):
    engine = engines(host=replace(assumed([2**28], "vgpu"), memory_bytes=0))
    monkeypatch.setattr(ram, "available_bytes", lambda: (100 if pids(engine) else 900) * MIB)
    for request in (jobs.flux(), jobs.inpaint()):
        pictures(engine.submit(request))
    assert [loaded.stack.kind for loaded in engine.fleet.deployments] == ["sdxl-inpaint"]
    engine.unload()
    monkeypatch.setattr(ram, "available_bytes", lambda: 100 * MIB)
    assert "they would be killed" in ending(engine.submit(jobs.flux())).message
    assert not pids(engine)


@pytest.mark.posix
def test_a_workers_private_memory_is_within_the_forecast(engines):
    engine = engines(settings={"demo": True})
    pictures(engine.submit(jobs.inpaint(model="demo-inpaint", size=(256, 256), steps=2)))
    memory = psutil.Process(pids(engine)[0]).memory_info()
    assert memory.rss - memory.shared <= engine.fleet.deployments[0].plan.host.private_bytes


@pytest.mark.parametrize("kind", ["flux", "inpaint"])
def test_the_size_that_a_refusal_recommends_can_be_drawn_on_the_first_runs_cards(kind, tmp_path):
    stack, host = synthetic.demo(kind), assumed([16 * MIB] * 2, "vgpu")

    def rig(side):
        request = counting.usual_request(stack)((side, side), steps=3, guidance=3.5)
        work = counting.workload(stack, request, pictures=4, previews=True)
        hardware = Hardware(strategy="stages")
        plan = profiles.planner(stack, work, host, hardware).plan()
        return rigs.Rig(stack, request, work, host, hardware, plan, {})

    with pytest.raises(DoesNotFit) as refusal:
        rig(1024)
    side = int(re.search(r"that fits is (\d+)x", str(refusal.value))[1])
    peaks = counting.peaks(rig(side), tmp_path)
    assert 12 * MIB < max(peaks.values()) <= 16 * MIB


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ({"PYTORCH_ALLOC_CONF": "a:1"}, {"PYTORCH_ALLOC_CONF": "a:1,expandable_segments:True"}),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},) * 2,
    ],
)
def test_expandable_segments_are_added_to_the_users_own_options(before, after):
    use_expandable_segments(environment := dict(before))
    assert environment == after


def test_a_cap_may_name_a_card_that_is_left_out(engines):
    engine = engines(3, gpus=(0, 1), cap={0: 4 * MIB, 1: 4 * MIB, 2: MIB})
    job = engine.submit(jobs.flux())
    assert len(pictures(job)) == 1
    with pytest.raises(DoesNotFit, match="largest size"):
        engine.fleet.planner(job.placed.deployment.stack, Workload(2048, 2048), job.hardware).plan()
    with pytest.raises(BadInput, match=r"no GPU 3\. In .Memory caps.* only GPU 0, 1 or 2\."):
        engine.fleet.host.selected(job.hardware).selected(Hardware(cap={3: MIB}))
