"""Cards and links by name, and what `plan` says of them."""

import json

import pytest

from shardstudio.errors import BadInput
from shardstudio.planning import named_host
from shardstudio.units import GIB
from tests.planning.test_planner import FLUX, planner


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("2x3090", ["RTX 3090"] * 2),
        (" 2 \u00d7 RTX 3090 ", ["RTX 3090"] * 2),
        ("GeForce RTX 4060 Ti, T4,2x12GiB", ["RTX 4060 Ti 16 GB", "T4", *["Assumed GPU"] * 2]),
        ("NVIDIA GeForce RTX 4070 Ti SUPER, Tesla T4", ["RTX 4070 Ti Super", "T4"]),
        ("l4x4", ["L4"] * 4),
    ],
)
def test_cards_are_read_as_people_write_them(text, names):
    assert [(c.index, c.name) for c in named_host(text).cards] == list(enumerate(names))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2x3095", "'3095' is not .* a known card.*3090"),
        ("gtx1080", "known card"),
        ("17x3090", "1 to 16"),
        ("2x", "1 to 16"),
    ],
)
def test_other_text_is_refused_with_the_remedy(text, words):
    with pytest.raises(BadInput, match=words):
        named_host(text)


def test_a_t4_is_planned_in_float16_with_its_own_memory():
    found = planner(FLUX, named_host("2xt4"))
    assert (found.plan().dtypes["transformer"], found.budgets) == (
        "float16",
        {0: 14 * GIB, 1: 14 * GIB},
    )


@pytest.mark.parametrize("strategy", ["stages", "sequence"])
def test_a_3060_gets_a_small_share_beside_a_4090(strategy):
    fast, slow = planner(FLUX, named_host("4090,3060"), strategy=strategy).plan().gpus
    assert 0.1 < slow.flops / (fast.flops + slow.flops) < 0.2


def test_plan_starts_with_the_time_and_the_gain_and_compares_the_strategies(cli):
    flags = "plan", "flux", "--assume-os", "linux", "--assume-gpus", "2x3090", "--assume-link"
    slow, quick = (json.loads(cli(*flags, link, "--json")[1]) for link in ("pcie3", "nvlink"))
    tensor = [plan["strategies"]["tensor"]["estimated_step_seconds"] for plan in (slow, quick)]
    assert tensor[0] > 1.5 * tensor[1]
    assert slow["gain_over_one_gpu"] == slow["strategies"]["sequence"]["gain_over_one_gpu"] > 1.7
    assert slow["strategies"]["guidance"]["fits"] is False
    lines = cli(*flags, "pcie3")[1].splitlines()
    assert lines[0].startswith("Fits. Strategy: sequence.")
    assert f"{slow['estimated_picture_seconds']:.1f} s for one picture" in lines[1]
    assert f"{slow['gain_over_one_gpu']:.2f}x the speed of GPU 0 alone" in lines[2]
    start = next(i for i, line in enumerate(lines) if line.startswith("strategy  gain over one"))
    names = [line.split()[0] for line in lines[start + 1 : start + 5]]
    assert names == ["stages", "replicas", "tensor", "sequence"]


def test_a_strategy_that_is_quicker_only_with_tiles_says_so(cli):
    flags = "--assume-link", "pcie4", "--size", "1536x1536", "--assume-gpus"
    text = cli("plan", "flux", *flags, "3070,t4")[1]
    (row,) = (line for line in text.splitlines() if line.startswith("sequence"))
    assert "tiled" in row
    assert "min a picture, with the VAE in tiles." in cli("plan", "flux", *flags, "2x2080ti")[1]


@pytest.mark.parametrize("command", [("plan", "flux"), ("bench",)])
def test_a_link_without_cards_is_refused(cli, command):
    code, _, error = cli(*command, "--assume-link", "pcie4")
    assert (code, "Add --assume-gpus" in error) == (2, True)
