"""Streamed blocks arrive on a side stream, in order, through a bounded amount of pinned memory."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardstudio.errors import StopRequested
from shardstudio.events import Notice
from shardstudio.planning import Workload, named_host
from shardstudio.runtime import virtual
from shardstudio.runtime.virtual import StreamRace
from shardstudio.runtime.weights import prefetch, upload
from shardstudio.runtime.weights.prefetch import Prefetcher
from shardstudio.settings import Hardware
from tests import jobs
from tests.planning import traced
from tests.runtime.runners import Flux, started


@pytest.mark.parametrize(
    ("wait", "planted", "words"),
    [
        # The first still waits for the helper thread, so only the order of the streams is lost.
        ("_wait_until_filled", lambda _, fetch: fetch.filled.result(), "reads what another"),
        ("_wait_until_vacated", lambda *_: None, "overwrites what another"),
    ],
)
def test_a_planted_missing_wait_is_caught(models, monkeypatch, wait, planted, words):
    assert jobs.difference(started(models, streams=True).draw(), jobs.usual()) <= 1
    monkeypatch.setattr(Prefetcher, wait, planted)
    # With room for one tensor in a buffer, the host would wait so often that it hides the race.
    monkeypatch.setattr(upload, "STAGING_BUFFERS", 2000)
    monkeypatch.setattr(upload, "STAGING_BYTES", 2**14)
    upload.staging.cache_clear()
    with pytest.raises(StreamRace, match=words):
        started(models, streams=True).draw()
    upload.staging.cache_clear()


@pytest.mark.parametrize("in_file", [torch.float8_e4m3fn, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_weights_are_cast_from_any_files_dtype(machine, monkeypatch, in_file, dtype):
    monkeypatch.setattr(prefetch, "STAGING_BYTES", 48)  # so that they are cast in many parts
    values = torch.randn(9, 31, generator=torch.Generator().manual_seed(0)).to(in_file)
    weight = prefetch.Weight({}, "weight", torch.empty(values.shape, dtype=dtype), [values])
    cycle = prefetch.Cycle([module := torch.nn.Module()], lambda _: [weight], repeats=False)
    with Prefetcher(torch.device("vgpu:0")).fetched(module, cycle) as [(_, copy)]:
        assert torch.equal(copy.cpu(), values.to(dtype))


def test_blocks_that_are_skipped_or_idle_do_not_put_the_others_out_of_order(models):
    controls = (jobs.control(start=0.25, end=0.75),)
    made = [
        started(models, streams=streams, block_cache=0.3).draw(steps=8, controls=controls)
        for streams in (False, True)
    ]
    assert jobs.difference(*made) == 0


def test_pictures_in_flight_share_the_slots(models):
    flux = started(models, cards=2, streams=True)
    alone = [flux.draw(seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: flux.draw(seed=seed), range(3)))
    assert [jobs.difference(*pair) for pair in zip(alone, together, strict=True)] == [0] * 3


def test_a_cancel_frees_the_slots_and_spoils_no_later_picture(models):
    flux, stop = started(models, streams=True), threading.Event()
    expected, at_rest = flux.draw(), virtual.machine.cards[0].allocated_bytes
    block = flux.pipeline.pipe.transformer.transformer_blocks[2]
    with block.register_forward_hook(lambda *_: stop.set()), pytest.raises(StopRequested):
        flux.draw(stop=stop)
    assert jobs.difference(flux.draw(), expected) == 0
    assert virtual.machine.cards[0].allocated_bytes == at_rest


def test_a_failure_in_the_helper_thread_costs_only_its_picture(models, monkeypatch):
    flux, calls = started(models, streams=True), itertools.count()
    expected = flux.draw()

    def failing(*arguments):
        if next(calls) >= 30:
            raise torch.OutOfMemoryError("planted")
        upload.upload_into(*arguments)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(prefetch, "upload_into", failing)
        flux.draw()
    assert jobs.difference(flux.draw(), expected) == 0


def test_where_pinning_fails_it_says_so_and_draws_the_same_picture(models):
    expected, flux = started(models, streams=True).draw(), Flux(models, streams=True)
    upload.staging.cache_clear()
    virtual.machine.can_pin = False
    notices = [update.text for update in flux.start() if isinstance(update, Notice)]
    made = flux.draw()
    upload.staging.cache_clear()
    assert ["cannot be pinned" in text for text in notices] == [True]
    assert jobs.difference(made, expected) == 0


def test_what_is_pinned_is_in_the_host_budget_however_much_streams(models):
    flux = started(models, streams=True)
    flux.draw()
    pinned_bytes = sum(buffer.nbytes for buffer in upload.staging(flux.pipeline.home)._buffers)
    plan = traced.planner(flux.stack, Workload(32, 32), named_host("3060"), Hardware()).plan()
    assert plan.host.private_bytes > plan.host.pinned_bytes == pinned_bytes == 32 * 2**20
