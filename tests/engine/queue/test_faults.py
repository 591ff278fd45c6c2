"""A fault costs at most the job in hand."""

import errno
import os
import shutil
import signal
import time
from dataclasses import replace

import psutil
import pytest
from safetensors.torch import load_file, save_file

from shardstudio.engine.fleet.processes import WorkerFailed, Workers
from shardstudio.engine.status import Watcher
from shardstudio.errors import BadInput, without_secrets
from shardstudio.events import Cancelled, Done, Progress, Saved
from shardstudio.planning import assumed
from shardstudio.protocol import Failure
from shardstudio.requests.tasks import Lora
from shardstudio.settings import log_file
from tests import jobs
from tests.engine.test_pictures import pids, seeded, with_loras
from tests.jobs import difference, ending, pictures, stock, wait_until


def denoising(engine, request):
    job = engine.submit(request)
    step = next(
        e for e in job.events() if isinstance(e, Progress) and e.stage == "Denoising" and e.done
    )
    return job, step.done


def next_step(job):
    """After a worker was lost, the first step of the second try."""
    events = job.events()
    next(e for e in events if "tried again" in getattr(e, "text", ""))
    next(e for e in events if isinstance(e, Progress) and e.stage == "Denoising" and e.done)


def assert_still_works(engine, kind="flux"):
    assert difference(pictures(engine.submit(getattr(jobs, kind)()))[0], jobs.usual(kind)) <= 1


@pytest.mark.parametrize(
    ("kind", "strategy"), [("flux", "stages"), ("flux", "tensor"), ("inpaint", "guidance")]
)
def test_cancel_stops_the_steps_and_leaves_the_group_in_step(engines, kind, strategy):
    engine = engines(strategy=strategy)
    job, _ = denoising(engine, getattr(jobs, kind)(steps=150, count=3))
    workers = pids(engine)
    engine.cancel(job)
    events = list(job.events())
    assert events[-1] == Cancelled()
    assert not any(isinstance(e, Saved) or getattr(e, "done", 0) > 100 for e in events)
    assert_still_works(engine, kind)
    assert pids(engine) == workers


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("strategy", ["stages", "tensor"])
@pytest.mark.parametrize(("sent", "words"), [("kill", "it was killed"), ("suspend", "no progress")])
def test_a_worker_killed_or_hung_in_a_step(engines, strategy, sent, words):
    engine = engines(strategy=strategy)
    job, _ = denoising(engine, jobs.flux(steps=150))
    workers = []
    for is_first in (True, False):
        engine.fleet.deployments[0].groups[0]._hang_seconds = 2
        workers += pids(engine)
        getattr(psutil.Process(workers[-1]), sent)()
        if is_first:
            next_step(job)
    assert words in ending(job).message
    assert not any(map(psutil.pid_exists, workers))
    assert_still_works(engine)


@pytest.mark.slow
def test_a_killed_workers_pictures_are_made_once_with_their_seeds(engines, tmp_path):
    engine, request = engines(), jobs.flux(steps=20, count=4)
    job, _ = denoising(engine, request)
    psutil.Process(pids(engine)[0]).kill()
    made = pictures(job)
    assert len(list((tmp_path / "data").glob("*.png"))) == 4
    assert list(map(difference, made, pictures(engine.submit(request)))) == [0] * 4


@pytest.mark.slow
def test_a_picture_whose_reload_is_killed_too_costs_no_other(engines):
    engine = engines(1)
    job, _ = denoising(engine, jobs.flux(steps=30, count=2))
    psutil.Process(first := pids(engine)[0]).kill()
    psutil.Process(wait_until(lambda: set(pids(engine)) - {first}).pop()).kill()
    assert ending(job).message.startswith("1 of 2 pictures could not be made")


def test_a_long_job_stops_when_every_worker_dies_and_can_be_tried_again(engines, monkeypatch):
    engine, run, seeds = engines(1), Workers.run, []

    def dies_from_the_third(group, task, *rest):
        seeds.append(task.seed)
        if task.seed >= 2:
            raise WorkerFailed(Failure("It was killed.", is_loss=True))
        return run(group, task, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Workers, "run", dies_from_the_third)
        job = engine.submit(jobs.flux(count=7))
        assert ending(job).message == "5 of 7 pictures could not be made. It was killed."
    assert seeds[:8] == [0, 1, 2, 2, 3, 3, 4, 4]
    with pytest.raises(BadInput, match="no job with that id"):
        engine.retry(job.id, "another visitor")
    assert len(pictures(engine.retry(job.id, job.visitor))) == 5
    assert sorted(result.seed for result in engine.store.jobs.results(job.id)) == list(range(7))
    with pytest.raises(BadInput, match="Only a failed or cancelled job"):
        engine.retry(job.id, job.visitor)


@pytest.mark.slow
@pytest.mark.parametrize("sent", ["kill", "suspend", None])
def test_a_load_that_is_killed_hung_or_cancelled(engines, sent):
    engine = engines()
    job = engine.submit(
        jobs.flux(
            model="demo-flux",
            controls=(jobs.control(controlnet="demo-controlnet"),),
            steps=9 if sent else 150,
        )
    )
    worker = wait_until(lambda: pids(engine))[0]
    engine.fleet.deployments[0].groups[0]._hang_seconds = 2
    if sent:
        getattr(psutil.Process(worker), sent)()
    else:
        engine.cancel(job)
    assert isinstance(ending(job), Done if sent else Cancelled)
    wait_until(lambda: not psutil.pid_exists(worker))
    assert_still_works(engine)


def test_a_failed_download_leaves_the_loaded_model_alone(engines, hub, models):
    hub.add("someone/flux", models / "flux")
    hub.refused = {"vae/diffusion_pytorch_model.safetensors"}
    engine = engines()
    assert_still_works(engine)
    workers = pids(engine)
    assert (
        "could not be downloaded" in ending(engine.submit(jobs.flux(model="someone/flux"))).message
    )
    assert_still_works(engine)
    assert pids(engine) == workers


@pytest.mark.slow
@pytest.mark.posix
def test_a_killed_rank_is_named_though_the_survivor_is_heard_first(engines):
    engine = engines(strategy="tensor")
    job, _ = denoising(engine, jobs.flux(steps=150))
    job.losses[0] = 1  # its second try
    group, victim = engine.fleet.deployments[0].groups[0], pids(engine)[-1]
    [mailbox] = group._mailboxes.values()
    os.kill(victim, signal.SIGSTOP)
    mailbox.put((0, Failure("pair.cc:547 Connection closed by peer")))
    wait_until(mailbox.empty)
    os.kill(victim, signal.SIGKILL)
    assert "ended unexpectedly: it was killed" in ending(job).message


@pytest.mark.posix
def test_a_crash_leaves_its_traceback_in_the_log(engines):
    engine = engines()
    job, _ = denoising(engine, jobs.flux(steps=150))
    job.losses[0] = 1  # its second try
    os.kill(pids(engine)[0], signal.SIGSEGV)
    assert "(Segmentation fault). The log that `doctor` names" in ending(job).message
    assert "planned.py" in log_file().read_text().rpartition("Fatal Python error")[2]


def test_a_job_keeps_the_lora_that_it_was_given_and_the_next_gets_the_new_one(
    engines, models, tmp_path
):
    file, engine = tmp_path / "training.safetensors", engines()
    shutil.copyfile(models / "flux-lora-1.safetensors", file)
    request = jobs.flux(loras=(Lora(str(file)),), steps=10, count=4)
    first, _ = denoising(engine, request)
    file.write_bytes(b"")  # as a trainer begins to save
    with pytest.raises(BadInput, match=r"training\.safetensors is incomplete"):
        engine.submit(request)
    shutil.copyfile(models / "flux-lora-2.safetensors", file)
    second = engine.submit(replace(request, count=1))
    made, [changed] = pictures(first), pictures(second)
    expected = stock(with_loras("flux", (1.0,))[0], num_inference_steps=10, generator=seeded(3))
    assert difference(made[3], expected) <= 1 < difference(made[0], changed)
    assert not list((engine.store.root / "loras").iterdir())


def test_a_larger_request_gets_a_new_plan_and_a_smaller_one_does_not(engines):
    engine = engines(host=assumed([12 * 2**20], "vgpu"))
    workers = []
    for side in (64, 32, 192):
        pictures(engine.submit(jobs.inpaint(model="demo-inpaint", size=(side, side), steps=2)))
        workers.append(pids(engine))
    assert workers[0] == workers[1] != workers[2]


@pytest.mark.parametrize(
    ("part", "key", "stage"),
    [
        ("unet", "conv_out.bias", "Denoising step 1"),
        ("vae", "decoder.conv_out.bias", "VAE decoding"),
        ("vae", "encoder.conv_out.bias", "VAE encoding"),
        ("text_encoder_2", "text_projection.weight", "Text encoding"),
    ],
)
def test_values_that_are_not_finite_name_their_stage(engines, models, tmp_path, part, key, stage):
    file = next(
        (shutil.copytree(models / "inpaint", tmp_path / "bad") / part).glob("*.safetensors")
    )
    weights = {name: weight.clone() for name, weight in load_file(file, backend="pread").items()}
    weights[key].fill_(float("nan"))
    save_file(weights, file)
    message = ending(engines().submit(jobs.inpaint(model=str(tmp_path / "bad")))).message
    assert message.startswith(f"{stage} gave values that are not finite")


def test_a_full_disk_keeps_the_finished_pictures(engines, monkeypatch, tmp_path):
    engine, sync = engines(1), os.fsync

    def fills_up(descriptor):
        sync(descriptor)
        if list(tmp_path.glob("data/*.png")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        assert "Free some space" in ending(engine.submit(jobs.flux(count=3))).message
    assert [path.suffix for path in (tmp_path / "data").iterdir()] == [".png"]
    assert_still_works(engine)


def test_both_pipelines_stay_loaded_until_unload(engines):
    engine = engines()
    watcher = Watcher(engine)
    for request in (jobs.flux(), jobs.inpaint()):
        pictures(engine.submit(request))
    workers = pids(engine)
    job = engine.submit(jobs.flux(steps=20))
    with pytest.raises(BadInput, match="Jobs are running"):
        engine.unload()
    pictures(job)
    assert pids(engine) == workers
    assert {"unet", "transformer"} <= set(watcher.status().gpus[1].component_bytes)
    engine.unload()
    assert [gpu.used_bytes for gpu in watcher.status().gpus] == [0, 0]
    assert not any(map(psutil.pid_exists, workers))
    watcher.close()


@pytest.mark.parametrize(
    "both_fit",
    [True, pytest.param(False, marks=pytest.mark.slow)],  # each switch then ends a worker
)
def test_fifty_switches_leak_nothing(engines, both_fit):
    engine = engines(1, cap={} if both_fit else {0: 1_100_000})
    requests, readings, held = [jobs.flux(steps=1), jobs.inpaint(steps=2)], [], []
    handles = psutil.Process.num_handles if psutil.WINDOWS else psutil.Process.num_fds
    for switch in range(50):
        pictures(engine.submit(requests[switch % 2]))
        assert len(engine.fleet.deployments) == 1 + (both_fit and switch > 0)
        if switch in (9, 49):
            processes = [psutil.Process(pid) for pid in (os.getpid(), *pids(engine))]
            reports = [loaded.groups[0].reports[0] for loaded in engine.fleet.deployments]
            readings.append([(handles(p), p.num_threads(), p.memory_info().rss) for p in processes])
            held.append([report.memory[0].allocated_bytes for report in reports])
    for early, late in zip(*readings, strict=True):
        assert late[0] <= early[0], "file handles"
        assert late[1] <= early[1] + 1, "threads; a picture's may still be ending"
        assert late[2] <= early[2] + 20 * 2**20, "host memory"
    assert held[0] == held[1]


def test_a_reading_from_mid_picture_never_replaces_a_later_one(engines, in_workers):
    in_workers(
        "import threading, time\n"
        "from shardstudio.worker import main, runner\n"
        "main._REPORT_SECONDS, read = 0.01, runner.Runner.report\n"
        "def slow(self):\n"
        "    report = read(self)\n"
        "    time.sleep(0.1 * ('keep_reporting' in threading.current_thread().name))\n"
        "    return report\n"
        "runner.Runner.report = slow\n"
    )
    engine = engines(1)
    pictures(engine.submit(jobs.flux(steps=8)))
    (loaded,), readings = engine.fleet.deployments, set()
    for _ in range(20):
        readings.add(loaded.groups[0].reports[0].memory[0].allocated_bytes)
        time.sleep(0.02)
    assert len(readings) == 1


def test_messages_lose_paths_and_tokens_but_not_links():
    text = "No '/srv/models/x y.png' with hf_abcdefgh123; see https://huggingface.co/a/b or a/b"
    assert (
        without_secrets(text) == "No 'x y.png' with [token]; see https://huggingface.co/a/b or a/b"
    )


@pytest.mark.parametrize(
    ("draws", "words"), [("pass", "access again"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_fault_that_also_breaks_the_clean_up_is_reported(engines, in_workers, draws, words):
    in_workers(
        "from shardstudio.worker.runner import Runner\n"
        "def run(self, *_):\n"
        "    self.faulted = True\n"
        f"    {draws}\n"
        "def after_task(self):\n"
        "    if hasattr(self, 'faulted'):\n"
        "        raise RuntimeError('an illegal memory access again')\n"
        "Runner.run, Runner.after_task = run, after_task\n"
    )
    engine = engines(host=assumed([2**28], "cpu"))
    assert words in ending(engine.submit(jobs.flux())).message
