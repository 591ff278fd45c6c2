"""What a plan says that it assumed, and what it advises."""

import json
import re
from dataclasses import replace

import pytest

from shardstudio.checkpoints import Selection, describe
from shardstudio.planning import Workload, named_host
from shardstudio.planning.advice import Advice
from shardstudio.settings import Hardware
from tests.planning import traced


def advice(host, model="flux-dev", side=1024, **hardware):
    work = Workload(side, side, controls=0)
    planner = traced.planner(describe(Selection(model)), work, host, Hardware(**hardware))
    return Advice(planner, planner.plan())


def test_a_quantised_file_is_suggested_only_where_its_estimate_gains():
    link_bound = " ".join(advice(named_host("3060", "pcie3x4"), side=512).notes)
    assert re.search(r"flux-dev-q8, 12.7 GB, an estimated \d+ s", link_bound)
    assert "--fp8" in link_bound
    assert not advice(named_host("3060")).notes  # it streams as much, but that is hidden
    assert not advice(named_host("3060", "pcie3x4"), "flux-dev-q4", 512).notes


def test_int8_is_offered_with_what_it_would_give():
    assert re.search(
        r"--int8\): an estimated [\d.]+ s a picture, 1.9\dx", advice(named_host("3090")).int8_text
    )
    assert "has no int8 tensor cores" in advice(named_host("v100")).int8_text
    assert not advice(named_host("3090"), int8=True).int8_text


def test_a_nearly_full_card_that_drives_a_monitor_gets_a_cap_to_try():
    def notes(name, drives_monitor, **hardware):
        host = named_host(name)
        card = replace(host.cards[0], drives_monitor=drives_monitor)
        return " ".join(advice(replace(host, cards=(card,)), **hardware).notes)

    assert "--cap 0=10GiB" in notes("3060", True)
    assert not (notes("3060", False) or notes("h100", True) or notes("3060", True, cap={0: 2**33}))


@pytest.mark.parametrize("card", ["3060ti", "RTX 4060", "5060"])
def test_plan_says_what_it_assumed_and_lists_the_blocks_on_request(cli, card):
    flags = "plan", "flux", "--assume-gpus", f"3090,{card}", "--assume-link", "pcie3x4"
    short = cli(*flags, "--assume-ram", "24GiB")[1]
    assert short.startswith("Fits. ") and "cuda:0" not in short
    assert "pcie3x4 assumed, with 3 GB/s from the host" in short and "24.0 GiB free" in short
    assert "monitor" in short and "cuda:0" in cli(*flags, "--blocks")[1]


def test_too_little_assumed_memory_does_not_fit(cli):
    flags = "plan", "flux", "--assume-gpus", "3060", "--json", "--assume-ram"
    answer = json.loads(cli(*flags, "1GiB")[1])
    assert (answer["fits"], answer["host_available_bytes"]) == (False, 2**30)
    assert json.loads(cli(*flags, "32GiB")[1])["with_int8"]["estimated_step_seconds"] > 0
    assert "Write it as 24GiB" in cli(*flags, "lots")[2]
