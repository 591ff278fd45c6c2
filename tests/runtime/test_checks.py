import pytest
import torch

from shardstudio.errors import StudioError
from shardstudio.runtime.checks import Checks


@pytest.mark.parametrize(
    ("has_bfloat16", "advice"), [(True, "bfloat16 or float32"), (False, "float32")]
)
def test_an_overflow_recommends_only_a_precision_that_the_cards_have(has_bfloat16, advice):
    with pytest.raises(StudioError, match=f"Choose the precision {advice} "):
        Checks(has_bfloat16).require_finite(torch.tensor(1e6).half(), "Text encoding")
