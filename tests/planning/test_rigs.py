"""A forecast is never low. `RIGS=100 make test ARGS="-k rigs"` tries more of them."""

import os

import pytest

from shardstudio.units import MIB
from tests.planning import counting, rigs

# Later seeds with rare cases: two nets on two cards, widened XLabs controls, a small picture.
SEEDS = sorted({*range(int(os.environ.get("RIGS", 2 * len(rigs.FEATURES)))), 35, 59, 70})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("demo", [False, True], ids=["full-width", "demo"])
def test_a_forecast_is_never_low_and_at_most_15_percent_high(seed, demo, tmp_path):
    assert_forecast_holds(rigs.rig(seed, demo), tmp_path)


@pytest.mark.parametrize("turn", range(1 + int(os.environ.get("RIGS", 0)) // 10))
@pytest.mark.parametrize("job", rigs.JOBS)
def test_so_is_that_of_each_other_job(job, turn, tmp_path):
    assert_forecast_holds(rigs.rig(list(rigs.JOBS).index(job) + turn, job=job), tmp_path)


def test_so_is_that_of_a_large_picture_that_is_decoded_in_tiles(tmp_path):
    rig = rigs.rig(13, job="SDXL, picture and control")
    assert rig.plan.tile_vae
    assert (rig.work.width, rig.work.height) == (1920, 1920)
    assert_forecast_holds(rig, tmp_path)


def test_so_is_that_of_a_block_cache_whose_first_block_has_a_card_to_itself(tmp_path):
    rig = rigs.rig(11, job="Fill")
    first, second = (
        rig.plan.groups[0][0].cards[f"transformer.transformer_blocks.{n}"] for n in (0, 1)
    )
    assert rig.hardware.block_cache
    assert first != second
    assert_forecast_holds(rig, tmp_path)


def test_so_is_that_of_a_sequence_that_reads_pixels_and_widens_blocks(tmp_path):
    rig = rigs.sequence_rig(3)
    assert rig.hardware.fp8
    assert rig.stack.configs["controlnet"]["conditioning_embedding_channels"]
    assert_forecast_holds(rig, tmp_path)


@pytest.mark.parametrize("turn", range(1 + int(os.environ.get("RIGS", 0)) // 10))
@pytest.mark.parametrize("job", [None, "demo", "picture and control", "Kontext", "klein"])
def test_so_is_that_of_each_rank_of_a_sequence(job, turn, tmp_path):
    options = {"demo": True} if job == "demo" else {"job": job}
    assert_forecast_holds(rigs.sequence_rig(turn, **options), tmp_path)


@pytest.mark.parametrize("turn", range(1 + int(os.environ.get("RIGS", 0)) // 10))
@pytest.mark.parametrize(
    ("seed", "job"), [(0, None), (1, None), (2, None), (8, "klein"), (0, "SDXL, two controls")]
)
def test_so_is_that_of_int8(seed, job, turn, tmp_path):
    assert_forecast_holds(rigs.int8_rig(seed + 4 * turn, job), tmp_path)


def assert_forecast_holds(rig, tmp_path):
    for card, peak in counting.peaks(rig, tmp_path).items():
        gpu = rig.plan.gpus[card]
        assert peak <= gpu.peak_bytes, (card, str(rig))
        # How many pictures meet at their worst is chance, so only one picture's share is held.
        alone = gpu.weights_bytes + gpu.working_bytes
        assert alone - peak <= max(0.15 * (peak - gpu.weights_bytes), 128 * MIB), (card, str(rig))
