"""A forecast is never low. `RIGS=100 make test ARGS="-k rigs"` tries more of them."""

import os

import pytest

from app.units import MIB
from tests.planning import counting, rigs

# Later seeds with rare cases: two nets on two cards, widened XLabs controls, a small picture.
SEEDS = sorted({*range(int(os.environ.get("RIGS", 2 * len(rigs.FEATURES)))), 35, 59, 70})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("demo", [False, True], ids=["full-width", "demo"])
def test_a_forecast_is_never_low_and_at_most_15_percent_high(seed, demo, tmp_path):
    rig = rigs.rig(seed, demo)
    for card, peak in counting.peaks(rig, tmp_path).items():
        gpu = rig.plan.gpus[card]
        assert peak <= gpu.peak_bytes, (card, str(rig))
        # How many pictures meet at their worst is chance, so only one picture's share is held.
        alone = gpu.weights_bytes + gpu.working_bytes
        assert alone - peak <= max(0.15 * (peak - gpu.weights_bytes), 128 * MIB), (card, str(rig))
