"""Plans for a machine without NCCL, and within the limits that Windows sets."""

import json
from dataclasses import replace

import pytest

from shardstudio.errors import BadInput, DoesNotFit
from shardstudio.planning import Workload, named_host
from shardstudio.planning.advice import Advice
from shardstudio.planning.hardware.systems import on_system
from shardstudio.planning.strategies import check_strategy
from shardstudio.settings import Hardware
from shardstudio.units import GIB
from tests.planning import traced
from tests.planning.test_planner import FLUX, SDXL

TWO = named_host("2x3090", system="windows")


def planner(stack, host=TWO, **hardware):
    work = Workload(1024, 1024, 28, len(stack.controlnets), guided=stack is SDXL)
    return traced.planner(stack, work, host, Hardware(**hardware))


@pytest.mark.parametrize(
    ("stack", "hardware", "strategy", "transport"),
    [
        (FLUX, {}, "sequence", "threads"),
        (FLUX, {"int8": True}, "sequence", "threads"),
        (SDXL, {}, "guidance", "pipes"),
    ],
)
def test_the_second_card_shares_the_picture(stack, hardware, strategy, transport):
    own = planner(stack, **hardware)
    plan = own.plan()
    assert (plan.strategy, plan.transport, plan.collective_groups) == (strategy, transport, [])
    assert plan.step_seconds < 0.8 * own.on_one_card().step_seconds


def test_one_copy_engine_slows_the_exchange():
    on_linux = planner(FLUX, named_host("2x3090"), int8=True).plan()
    assert planner(FLUX, int8=True).plan().step_seconds > 1.2 * on_linux.step_seconds
    assert on_system(TWO, "linux") == named_host("2x3090")


def test_more_threads_wait_for_the_interpreter_so_auto_takes_fewer():
    host = named_host("6x5090", "pcie4", "windows")
    on_all = planner(FLUX, host, strategy="sequence").plan()
    assert (on_all.cards_per_picture, on_all.in_threads) == (6, True)
    assert on_all.step_seconds == pytest.approx(6 * 0.11)
    assert planner(FLUX, host).plan().cards_per_picture <= 3


def test_what_cannot_run_is_refused_before_any_load():
    assert "needs NCCL, and torch has none for Windows" in planner(FLUX).compare()["tensor"]
    with pytest.raises(BadInput, match="tensor strategy needs NCCL"):
        check_strategy(TWO, Hardware(strategy="tensor"))
    with pytest.raises(DoesNotFit, match="needs Triton"):
        planner(FLUX, compile=True).plan()
    compiling = planner(FLUX, replace(TWO, has_triton=True), compile=True)
    assert compiling.plan().strategy == "stages"
    assert "the sequence strategy needs NCCL" in compiling.compare()["sequence"]


def test_the_drivers_budget_bounds_a_card_that_looks_free():
    card = replace(TWO.cards[0], driver_bytes=20 * GIB)
    assert TWO.budget_bytes(card, Hardware()) == 19 * GIB
    assert TWO.budget_bytes(replace(card, used_bytes=6 * GIB), Hardware()) == 17 * GIB


def test_the_gpus_memory_counts_against_the_page_file():
    free = planner(FLUX).plan()
    assert free.host.commit_bytes > sum(gpu.peak_bytes for gpu in free.gpus) > 36 * GIB
    tight = planner(FLUX, replace(TWO, commit_room_bytes=30 * GIB))
    assert (plan := tight.plan()).strategy == "stages" and plan.host.commit_bytes < 30 * GIB
    assert "With a larger page file" in Advice(tight, plan).notes[0]
    with pytest.raises(DoesNotFit, match=r"page file is too small.* 12.0 GiB is left"):
        planner(FLUX, replace(TWO, commit_room_bytes=12 * GIB)).plan()
    assert (
        planner(FLUX, replace(TWO, commit_room_bytes=12 * GIB), gpus=(0,), cap={0: 9 * GIB})
        .plan()
        .fits
    )


@pytest.mark.parametrize(("name", "has_tensor"), [("Windows", False), ("linux", True)])
def test_plan_answers_for_either_system(cli, name, has_tensor):
    _, out, _ = cli("plan", "flux", "--assume-gpus", "2x3090", "--assume-os", name, "--json")
    plan = json.loads(out)
    assert (plan["strategy"], plan["strategies"]["tensor"]["fits"]) == ("sequence", has_tensor)
    assert bool(plan["host_commit_bytes"]) is not has_tensor
