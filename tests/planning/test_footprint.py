"""Footprints against the real classes, loaded and run by the workers' own code."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shardstudio.checkpoints import Selection, catalog, describe
from shardstudio.checkpoints.synthetic import full_size
from shardstudio.planning import MemorySaving, Workload, assumed
from shardstudio.runtime import virtual
from shardstudio.runtime.weights import loading
from shardstudio.settings import Hardware
from shardstudio.units import MIB
from tests.planning import counting, traced
from tests.planning.counting import Counted

SELECTIONS = [
    Selection("flux-dev", ("union-pro",)),
    Selection("flux-schnell", ("xlabs-canny",), vae="taef1"),
    Selection("sdxl-inpaint"),
    Selection("demo-flux", ("demo-controlnet",)),
    Selection("demo-inpaint"),
    Selection("flux-fill"),
    Selection("klein-4b"),
]


@pytest.mark.parametrize("selection", SELECTIONS, ids=lambda s: s.model)
def test_pieces_hold_every_parameter_exactly_once(selection):
    assert_pieces_are_whole(describe(selection))


@pytest.mark.parametrize(
    "keys", [{"is_gated_act": True}, {"feed_forward_proj": "gated-gelu", "is_gated_act": False}, {}]
)
def test_t5s_gates_are_read_as_transformers_reads_them(keys):
    stack = describe(SELECTIONS[3])
    t5 = stack.networks["text_encoder_2"]
    config = {k: v for k, v in t5.config.items() if k not in ("is_gated_act", "feed_forward_proj")}
    networks = {**stack.networks, "text_encoder_2": replace(t5, config=config | keys)}
    assert_pieces_are_whole(replace(stack, networks=networks))


def assert_pieces_are_whole(stack):
    pieces = traced.planner(stack, Workload(64, 64), assumed([2**40]), Hardware()).plan().pieces
    for name, part in stack.networks.items():
        model, seen = loading.build(part), []
        for piece in (piece for piece in pieces if piece.component == name):
            own = {p for path in piece.paths for p in model.get_submodule(path).parameters()}
            assert sum(p.numel() for p in own) == piece.count.total, piece.name
            seen += own
        # Tied weights in two pieces would show up twice.
        assert sorted(map(id, seen)) == sorted(map(id, model.parameters()))


def test_every_catalog_model_can_be_described_offline(hub):
    hub.down = True
    nets = [own for own in catalog.CATALOG.values() if own.kind == "controlnet" and not own.demo]
    models = {
        "flux": "flux-dev",
        "sdxl": "sdxl-base",
        "qwen": "qwen-image",
        "z_image": "z-image-turbo",
    }
    stacks = [describe(Selection(models[net.family], (net.name,))) for net in nets]
    of_flux = (stack.networks["controlnet"] for stack in stacks if stack.family.name == "flux")
    assert [net.config["num_layers"] for net in of_flux] == [6, 5, 5, 2, 5]
    assert not describe(Selection("realvisxl-inpaint")).networks["vae"].config["force_upcast"]


def assert_forecast_holds(counted, size):
    plan, machine = counted.draw(size)
    for gpu, card, weights in zip(plan.gpus, machine.cards, counted.weights, strict=True):
        assert gpu.weights_bytes == pytest.approx(weights, abs=MIB)
        allowed = max(0.15 * (card.peak_bytes - weights), 128 * MIB)
        assert 0 <= gpu.peak_bytes - card.peak_bytes <= allowed, (size, gpu.index)
        assert card.peak_bytes <= card.total_bytes
    return plan


@pytest.mark.parametrize(
    ("stack", "cards", "sizes", "options"),
    [
        (counting.flux, "8x24GiB", [(2048, 2048), (512, 512), (768, 1536)], {}),
        (counting.flux, "2x22731MiB", [(1024, 1024)], {}),
        (counting.sdxl, "8x32GiB", [(2048, 2048), (512, 512)], {}),
        (lambda: counting.flux("union-pro"), "4x24GiB", [(2048, 2048)], {"controls": 2}),
        (counting.sdxl_union, "4x12GiB", [(1536, 1536), (512, 512)], {"controls": 2}),
        (lambda: counting.flux("xlabs-canny"), "2x40GiB", [(1536, 1536)], {}),
        (counting.flux, "8x24GiB", [(2048, 2048)], {"dtype": "float16", "fp8": True}),
        (
            lambda: full_size(Selection("klein-9b")),
            "4x12GiB",
            [(1024, 1024), (256, 256)],
            {"job": partial(counting.editing, pictures=3)},
        ),
    ],
    ids=["flux", "two-a10s", "sdxl", "two-controls", "sdxl-union", "xlabs", "fp8", "klein"],
)
def test_the_forecast_peak_is_near_the_counted_one(stack, cards, sizes, options):
    counted = Counted(stack(), cards, sizes[0], **options)
    for size in sizes:
        assert_forecast_holds(counted, size)


def test_guidance_halves_the_controlnets_arithmetic_too():
    size, flops = (1024, 1024), {}
    for strategy, cards in (("stages", "40GiB"), ("guidance", "2x40GiB")):
        counted = Counted(counting.sdxl_union(), cards, size, strategy=strategy)
        plan, machine = counted.draw(size)
        assert plan.gpus[0].peak_bytes - machine.cards[0].peak_bytes >= 0
        two_steps = machine.cards[0].flops
        flops[strategy] = two_steps - counted.draw(size, steps=1)[1].cards[0].flops
    assert flops["stages"] == pytest.approx(19.9e12, rel=0.005)
    assert flops["guidance"] == pytest.approx(flops["stages"] / 2, rel=0.001)


def test_a_rank_that_does_not_decode_is_forecast_by_its_encoding():
    size = (2048, 2048)
    counted = Counted(counting.sdxl(), "2x40GiB", size, rank=1, strategy="guidance")
    plan, machine = counted.draw(size, steps=1)
    counted_bytes, gpu = machine.cards[1].peak_bytes, plan.gpus[1]
    assert 0 <= gpu.peak_bytes - counted_bytes <= 0.03 * gpu.working_bytes + 128 * MIB


@pytest.mark.parametrize(
    ("cards", "saving"),
    [("24GiB", MemorySaving.MODULATION_ONCE), ("2x8GiB", MemorySaving.BLOCKS_STREAMED)],
)
def test_full_size_flux_runs_on_small_cards_by_streaming(cards, saving):
    plan = assert_forecast_holds(Counted(counting.flux(), cards, (1024, 1024)), (1024, 1024))
    assert plan.saving == saving
    assert any("stream through a GPU" in note for note in plan.notes)


@pytest.mark.parametrize(("prefer", "most_bytes"), [("throughput", 36e6), ("latency", 180e6)])
def test_flux_on_two_a10s_is_balanced_and_quiet(prefer, most_bytes):
    """For one picture the ControlNet runs beside the transformer, so its residuals cross too."""
    size = (1024, 1024)
    counted = Counted(counting.flux(), "2x22731MiB", size, prefer=prefer)

    def totals(machine):
        crossed = sum(n for link, n in machine.copied_bytes.items() if "cpu" not in link)
        return np.array([*(card.flops for card in machine.cards), crossed], dtype=float)

    assert counted.draw(size)[0].saving == MemorySaving.RESIDENT
    two_steps = totals(virtual.machine)
    first, second, crossed = two_steps - totals(counted.draw(size, steps=1)[1])
    assert max(first, second) / (first + second) <= 0.55
    assert first + second == pytest.approx(81.4e12, rel=0.005)  # 82.7 with the unused block
    assert crossed <= most_bytes
    assert counted.plan.traffic_bytes == pytest.approx(crossed, rel=0.02)
