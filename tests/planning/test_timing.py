"""The cost model, against the virtual GPUs' clock. Nothing here depends on real time."""

import json
from dataclasses import replace

import pytest

from shardstudio.checkpoints import synthetic
from shardstudio.cli.bench import simulated
from shardstudio.engine.fleet.fleet import serves_as_well
from shardstudio.planning import Workload, named_host
from shardstudio.planning.cost import timing
from shardstudio.planning.hardware.systems import on_system
from shardstudio.planning.plan import cards_of
from shardstudio.settings import Hardware, Settings
from shardstudio.units import GIB
from tests.planning import counting, rigs, traced
from tests.planning.test_planner import FLUX, planner


def with_memory(host, gib):
    return replace(host, cards=tuple(replace(c, total_bytes=int(gib * GIB)) for c in host.cards))


@pytest.fixture(scope="module")
def simulator():
    return simulated.Simulator(rigs.shortened(counting.flux()), Settings())


@pytest.mark.parametrize(
    ("host", "strategy"),
    [
        (named_host("2xa10", "pcie3"), "stages"),
        (named_host("2xa10", "pcie4"), "tensor"),
        (named_host("3090,3060,3060", "pcie4"), "sequence"),
        (with_memory(named_host("2xt4", "pcie3"), 5.5), "sequence"),
        (with_memory(named_host("3090"), 5), "stages"),
    ],
    ids=["control beside", "tensor", "unequal", "streaming ranks", "streaming"],
)
def test_a_steps_estimate_is_within_a_tenth_of_the_clock(simulator, host, strategy):
    result = simulator.result(simulated.Run("", host, strategy))
    assert result["estimated_step_seconds"] == pytest.approx(result["step_seconds"], rel=0.1)


@pytest.mark.parametrize("cards", ["3090", "2x3090", "2x4090", "v100"])
def test_so_is_that_of_a_step_in_int8(monkeypatch, cards):
    monkeypatch.setattr(timing, "_HOST_SECONDS_PER_STEP", 0.055 * 9 / 62)  # as it has few blocks
    settings = Settings(hardware=Hardware(int8=True))
    simulator = simulated.Simulator(rigs.shortened(counting.flux()), settings)
    result = simulator.result(simulated.Run("", named_host(cards), "auto"))
    assert result["estimated_step_seconds"] == pytest.approx(result["step_seconds"], rel=0.1)


def test_bench_simulates_two_named_cards(cli, tmp_path, monkeypatch):
    """With few blocks. `python -m benchmarks.simulation` holds the whole model's figures."""
    whole = synthetic.full_size
    monkeypatch.setattr(synthetic, "full_size", lambda chosen: rigs.shortened(whole(chosen)))
    flags = "--assume-gpus", "2xa10", "--assume-link", "pcie3", "--strategy", "sequence"
    code, out, _ = cli("bench", *flags, "--out", tmp_path / "bench.json")
    saved = json.loads((tmp_path / "bench.json").read_text())
    one, batch = saved["rows"]
    assert (code, saved["figures"], "simulated" in out) == (0, "simulated", True)
    assert one["stock_step_seconds"] / one["step_seconds"] > 1.65
    assert batch["stock_picture_seconds"] > batch["picture_seconds"]
    assert f"{one['step_seconds']:.3f}" in out


@pytest.mark.parametrize("system", ["linux", "windows"])
@pytest.mark.parametrize("run", simulated.PUBLISHED, ids=lambda run: run.title)
def test_auto_is_within_5_percent_of_the_best_strategy(run, system):
    prefer, time = ("throughput", "batch") if run.pictures > 1 else ("latency", "picture")
    found = planner(FLUX, on_system(run.host, system), pictures=run.pictures, prefer=prefer)
    plans = [found.plan(), *(p for p in found.compare().values() if not isinstance(p, str))]
    chosen, *named = (getattr(plan, f"{time}_seconds") for plan in plans)
    assert chosen <= 1.05 * min(named)
    assert not plans[0].tile_vae
    if system == "linux":  # Windows keeps part of each card, so more streams
        assert plans[0].host.total_bytes <= (run.host.memory_bytes or 32 * GIB)


def test_where_a_short_picture_ties_auto_takes_the_quicker_step():
    """With the host link that is measured through the pinned buffers."""
    host = named_host("2xa10", "pcie4")
    host = replace(host, cards=tuple(replace(c, host_bytes_per_second=10e9) for c in host.cards))
    found = traced.planner(FLUX, Workload(1024, 1024, steps=4), host, Hardware())
    assert found.named("tensor").picture_seconds < found.plan().picture_seconds
    assert found.plan().strategy == "sequence"


@pytest.mark.parametrize(
    ("cards", "pictures", "expected"),
    [
        ("4090,3060", 2, [[0, 1]]),  # the 3060 would be too slow to draw, and has the encoders
        ("4090,3060", 60, [[0], [1]]),
        ("2x4090,3060", 4, [[0], [1]]),
        ("2x3090", 3, [[0, 1]]),  # replicas would need two rounds
        ("2x3090", 4, [[0], [1]]),
    ],
)
def test_a_batch_is_planned_by_when_its_last_picture_ends(cards, pictures, expected):
    plan = planner(FLUX, named_host(cards), pictures=pictures, prefer="throughput").plan()
    assert [sorted(cards_of(group)) for group in plan.groups] == expected


def test_a_fast_card_that_is_too_small_does_not_keep_the_others_from_sharing():
    two, three = (
        planner(FLUX, named_host(cards, "pcie4"), side=2048).plan()
        for cards in ("3090,4070", "3090,4070,4GiB")
    )
    assert (three.strategy, three.picture_seconds) == ("sequence", two.picture_seconds)


@pytest.mark.parametrize(
    ("first", "second", "stays"),
    [((512, 4), (1024, 28), False), ((1024, 28), (512, 4), True), ((2048, 28), (1024, 28), True)],
)
def test_a_loaded_plan_makes_way_only_for_a_clearly_faster_one(first, second, stays):
    before, now = (
        traced.planner(
            FLUX, Workload(side, side, steps, pictures=4), named_host("2x3090"), Hardware()
        )
        for side, steps in (first, second)
    )
    assert serves_as_well(now.refit(before.plan()), now.plan(), "latency") is stays


def test_block_caching_shortens_a_long_picture_and_not_a_step_or_a_short_picture():
    def plan(steps, threshold):
        work, hardware = Workload(1024, 1024, steps), Hardware(block_cache=threshold)
        return traced.planner(FLUX, work, named_host("a6000"), hardware).plan()

    assert plan(28, 0.1).step_seconds == plan(28, 0).step_seconds
    assert 0.6 < plan(28, 0.1).picture_seconds / plan(28, 0).picture_seconds < 0.8
    assert plan(3, 0.1).picture_seconds == plan(3, 0).picture_seconds
