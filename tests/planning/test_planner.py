import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardstudio.checkpoints import Selection, describe
from shardstudio.errors import BadInput, DoesNotFit
from shardstudio.planning import (
    PRESETS,
    Arrangement,
    Card,
    Host,
    MemorySaving,
    Workload,
    assumed,
    named_host,
)
from shardstudio.planning.cost.forecast import card_needs
from shardstudio.planning.strategies import STAGES
from shardstudio.settings import Hardware
from shardstudio.units import GIB, parse_cards
from tests.planning import traced

FLUX = describe(Selection("flux-dev", ("union-pro-2",)))
SDXL = describe(Selection("sdxl-inpaint"))


def planner(stack, cards, side=1024, pictures=1, **hardware):
    host = assumed(parse_cards(cards)) if isinstance(cards, str) else cards
    return traced.planner(
        stack, Workload(side, side, pictures=pictures), host, Hardware(**hardware)
    )


def cards_of(plan, component):
    return {
        card for name, card in plan.groups[0][0].cards.items() if name.startswith(f"{component}.")
    }


def hosts(sizes, most):
    card = st.tuples(sizes, st.sampled_from([45e12, 60e12, 150e12]))
    return st.lists(card, min_size=1, max_size=most).map(
        lambda cards: Host(
            tuple(Card(i, "card", size, flops=f) for i, (size, f) in enumerate(cards))
        )
    )


@settings(max_examples=120)
@given(
    stack=st.sampled_from([FLUX, SDXL]),
    host=hosts(st.integers(2 * GIB, 48 * GIB), 6),
    side=st.sampled_from([512, 1024, 2048]),
    pictures=st.sampled_from([1, 8]),
    strategy=st.sampled_from(
        ["auto", "auto", "stages", "stages", "replicas", "guidance", "tensor", "sequence"]
    ),
    fp8=st.booleans(),
)
def test_a_plan_keeps_its_budgets_and_places_every_piece_once(
    stack, host, side, pictures, strategy, fp8
):
    try:
        plan = planner(stack, host, side, pictures, strategy=strategy, fp8=fp8).plan()
    except DoesNotFit as refusal:
        assert re.search("is missing|needs|only|is not for", str(refusal))
        return
    for gpu, card in zip(plan.gpus, host.cards, strict=True):
        assert gpu.weights_bytes <= gpu.peak_bytes <= gpu.needed_bytes <= gpu.budget_bytes
        assert gpu.budget_bytes == card.total_bytes - GIB
    ranks = [rank for group in plan.groups for rank in group]
    assert all(sorted(rank.cards) == sorted(piece.name for piece in plan.pieces) for rank in ranks)
    used = [card for rank in ranks for card in set(rank.cards.values())]
    assert len(used) == len(set(used))


def shortened(stack):
    changes = {
        "transformer": {"num_layers": 2, "num_single_layers": 2},
        "controlnet": {"num_layers": 1},
        "text_encoder_2": {"num_layers": 1},
    }
    networks = {
        n: replace(p, config={**p.config, **changes.get(n, {})}) for n, p in stack.networks.items()
    }
    return replace(stack, networks=networks)


def deals(units, order):
    for ends in itertools.combinations_with_replacement(range(len(units) + 1), len(order) - 1):
        spans = itertools.pairwise((0, *ends, len(units)))
        yield {
            p.name: c.index
            for c, (a, b) in zip(order, spans, strict=True)
            for u in units[a:b]
            for p in u.pieces
        }


@settings(max_examples=12)
@given(host=hosts(st.integers(2 * GIB, 6 * GIB), 3))
def test_small_cases_equal_exhaustive_search(host):
    subject = planner(shortened(FLUX), host)
    stager = subject._all._stager(STAGES, 1)
    footprint, units = stager.footprint, stager.footprint.step.units

    def cost(cards):
        arrangement = Arrangement(cards, cards[units[0].pieces[0].name])
        needs = [card_needs(footprint, arrangement, card.index, False) for card in host.cards]
        if any(need.one_picture_bytes > subject.budgets[i] for i, need in enumerate(needs)):
            return None
        seconds = max(
            sum(u.flops for u in units[slice(*n.segment)]) / c.flops
            for n, c in zip(needs, host.cards, strict=True)
        )
        return round(seconds, 9), sum(footprint.segments.incoming_bytes[n.segment] for n in needs)

    costs = (
        cost(chain | text | {piece.name: card.index for piece in footprint.vae.pieces})
        for order in itertools.permutations(host.cards)
        for chain in deals(units, order)
        for text in deals(footprint.text, order)
        for card in order
    )
    found = stager.arrange(host.cards, MemorySaving.RESIDENT)
    assert (found and cost(found.cards)) == min(filter(None, costs), default=None)


def test_a_faster_card_gets_more_of_the_work():
    host = Host((Card(0, "slow", 48 * GIB, flops=50e12), Card(1, "fast", 48 * GIB, flops=150e12)))
    slow, fast = planner(FLUX, host, strategy="stages").plan().gpus
    assert fast.flops / slow.flops == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("stack", [FLUX, SDXL])
def test_stages_by_name_uses_every_card(stack):
    assert all(gpu.flops for gpu in planner(stack, "8x32GiB", strategy="stages").plan().gpus)


@pytest.mark.parametrize(
    ("stack", "cards", "options", "expected"),
    [
        (FLUX, "2x24GiB", {}, ("sequence", 2, 1)),
        (FLUX, named_host("4xl4", "pcie4"), {}, ("sequence", 4, 1)),
        (FLUX, named_host("4x3090", "pcie3"), {}, ("sequence", 3, 1)),  # the links are full
        (FLUX, named_host("4090,3060"), {}, ("stages", 2, 1)),  # the 3060 has the encoders
        (FLUX, "3x24GiB", {"pictures": 8, "prefer": "throughput"}, ("replicas", 1, 3)),
        (FLUX, PRESETS["a100x4"], {}, ("sequence", 4, 1)),
        (FLUX, PRESETS["a100x4"], {"pictures": 8, "prefer": "throughput"}, ("replicas", 1, 4)),
        (FLUX, replace(PRESETS["a100x4"], no_collectives="no NCCL"), {}, ("sequence", 2, 1)),
        (SDXL, "4x24GiB", {"pictures": 8}, ("guidance", 2, 2)),
        (SDXL, "4x24GiB", {"pictures": 8, "prefer": "throughput"}, ("replicas", 1, 4)),
    ],
)
def test_what_auto_chooses(stack, cards, options, expected):
    plan = planner(stack, cards, **options).plan()
    assert (plan.strategy, plan.cards_per_picture, len(plan.groups)) == expected


def test_tensor_fits_flux_on_two_a10s():
    plan = planner(FLUX, "2x22731MiB", strategy="tensor").plan()
    assert (plan.saving, plan.fits) == (MemorySaving.RESIDENT, True)


@pytest.mark.parametrize(
    ("cards", "saving"),
    [
        ("40GiB", MemorySaving.RESIDENT),
        ("37.5GiB", MemorySaving.TEXT_STREAMED),
        ("24GiB", MemorySaving.MODULATION_ONCE),
        ("12GiB", MemorySaving.BLOCKS_STREAMED),
        ("4GiB", MemorySaving.TILED),
    ],
)
def test_it_steps_down_no_further_than_it_must(cards, saving):
    plan = planner(FLUX, cards).plan()
    assert plan.saving == saving
    assert bool(plan.notes) == (saving > MemorySaving.RESIDENT)


def test_fp8_is_only_ever_a_choice_and_says_what_it_does():
    host, cap = named_host("4090"), {0: 14 * GIB}
    plain, fp8 = (planner(FLUX, host, cap=cap, fp8=on).plan() for on in (False, True))
    assert not any("fp8" in note for note in plain.notes)
    assert fp8.saving < plain.saving
    assert "changes the picture" in fp8.notes[-1]


def test_a_refusal_says_what_is_missing_and_what_would_fit():
    with pytest.raises(DoesNotFit) as refusal:
        planner(FLUX, "3072MiB").plan()
    missing, side = map(
        int, re.search(r"(\d+) MiB is missing.* is (\d+)x", str(refusal.value)).groups()
    )
    assert planner(FLUX, f"{3072 + missing + 1}MiB").plan().fits
    assert planner(FLUX, "3072MiB", side).plan().fits
    for too_little in (
        planner(FLUX, f"{3072 + missing - 2}MiB"),
        planner(FLUX, "3072MiB", side + 16),
    ):
        with pytest.raises(DoesNotFit):
            too_little.plan()


def test_a_budget_is_free_memory_less_the_reserve_within_the_cap():
    host = Host(
        (Card(0, "a", 24 * GIB, used_bytes=3 * GIB), Card(1, "b", 24 * GIB), Card(2, "c", GIB))
    )
    assert planner(SDXL, host, cap={1: 10 * GIB}, gpus=(0, 1)).budgets == {0: 20 * GIB, 1: 9 * GIB}
    with pytest.raises(BadInput, match="There is no GPU 5"):
        planner(SDXL, host, gpus=(5,))
    with pytest.raises(BadInput, match=r"^VAE is pinned to GPU 5, and there is no .* 0, 1 or 2\.$"):
        planner(SDXL, host, pin={"vae": 5})


@pytest.mark.parametrize("strategy", ["auto", "stages"])
def test_pinned_components_stay_on_their_cards(strategy):
    pins = {"controlnet": 2, "text_encoder_2": 0, "vae": 1, "transformer": 1}
    plan = planner(FLUX, "3x32GiB", pin=pins, strategy=strategy).plan()
    assert {name: cards_of(plan, name) for name in pins} == {n: {card} for n, card in pins.items()}


@pytest.mark.parametrize(
    ("stack", "capability", "denoiser", "vae"),
    [
        (FLUX, (8, 6), "bfloat16", "bfloat16"),
        (FLUX, (7, 0), "float16", "float32"),
        (SDXL, (7, 0), "float16", "float16"),
    ],
)
def test_precision_follows_the_oldest_card_of_a_plan(stack, capability, denoiser, vae):
    host = Host(
        (
            Card(0, "new", 32 * GIB, capability=(9, 0)),
            Card(1, "other", 32 * GIB, capability=capability),
        )
    )
    dtypes = planner(stack, host, strategy="stages").plan().dtypes
    assert (dtypes[stack.denoiser], dtypes["vae"]) == (denoiser, vae)


def test_a_card_without_kernels_is_refused_with_the_remedy():
    v100 = Card(1, "V100", 32 * GIB, unusable="No kernels. Install cu126.")
    with pytest.raises(BadInput, match=r"No kernels.*cu126.*leave GPU 1 out of .GPUs. .--gpus"):
        planner(SDXL, Host((Card(0, "A10", 24 * GIB), v100)))
