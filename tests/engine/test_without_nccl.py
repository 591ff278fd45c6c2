"""Where NCCL is missing or fails its self-test, the cards still share a picture."""

from dataclasses import replace

import psutil
import pytest

from shardstudio.engine.fleet import processes
from shardstudio.events import Failed
from shardstudio.planning import Card, Host
from tests import jobs
from tests.engine.queue.test_faults import denoising
from tests.engine.test_pictures import pids
from tests.jobs import difference, ending, pictures, wait_until
from tests.pipelines.cases import CASES

# Only their arithmetic takes time, so sharing it pays even for a small model.
SLOW = Host(tuple(Card(i, "card", 2**28, flops=1e6, flops_per_byte=0.01) for i in (0, 1)), "vgpu")


def transport(engine):
    return engine.fleet.deployments[0].plan.transport


@pytest.mark.parametrize(("name", "expected"), [("text", "threads"), ("sdxl-text", "pipes")])
def test_auto_shares_a_picture_with_no_torch_distributed(engines, in_workers, name, expected):
    in_workers("import torch\ndel torch.distributed.init_process_group\n")
    host = replace(SLOW, no_collectives="there is none")
    engine = engines(host=host, strategy="auto", pictures=1)
    (made,) = pictures(engine.submit(CASES[name].request))
    assert transport(engine) == expected
    assert difference(made, CASES[name].stock()) <= 1


@pytest.mark.posix
@pytest.mark.parametrize("strategy", ["auto", "sequence", "tensor"])
def test_threads_stand_in_after_a_failed_self_test(engines, monkeypatch, strategy):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    engine = engines(host=SLOW, strategy=strategy, pictures=1)
    job = engine.submit(CASES["text"].request)
    if strategy == "tensor":
        assert isinstance(failure := ending(job), Failed)
        assert "needs NCCL" in failure.message and "no-such-interface" in failure.message
    else:
        assert difference(pictures(job)[0], CASES["text"].stock()) <= 1
        assert transport(engine) == "threads"
    retry, last = (text for text in job.notices if "no-such-interface" in text)
    assert "without peer access" in retry and "through host memory" in last


@pytest.mark.posix
def test_a_self_test_that_hangs_is_given_up_but_a_slow_start_is_not(
    engines, in_workers, monkeypatch
):
    monkeypatch.setattr(processes, "_LINK_TEST_SECONDS", 0.1)
    in_workers(
        "import time\n"
        "from shardstudio.worker import runner\n"
        "def start(self, channel, real=runner.Runner.start):\n"
        "    time.sleep(0.5 * self._setup.rank)\n"
        "    if self._setup.rank:\n"
        "        open(__import__('os').environ['STARTED'], 'a').write('x')\n"
        "    real(self, channel)\n"
        "runner.Runner.start = start\n"
        "runner.connect = lambda *_: time.sleep(3600)\n"
    )
    engine = engines(host=SLOW, strategy="sequence")
    monkeypatch.setenv("STARTED", str(started := engine.settings.data_dir.with_name("started")))
    job = engine.submit(jobs.flux())
    assert difference(pictures(job)[0], jobs.usual()) <= 1
    assert sum("did not answer each other" in text for text in job.notices) == 2
    assert (started.read_text(), transport(engine)) == ("xx", "threads")


def test_a_killed_half_of_guidance_frees_the_other(engines):
    engine = engines(strategy="guidance")
    job, _ = denoising(engine, jobs.inpaint(steps=150))
    job.losses[0], workers = 1, pids(engine)  # its second try
    psutil.Process(workers[1]).kill()
    assert "ended unexpectedly" in ending(job).message
    wait_until(lambda: not any(map(psutil.pid_exists, workers)))
