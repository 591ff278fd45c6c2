import pytest

from shardstudio_ui.tabs.draw_tab import _advice_for_net


@pytest.mark.parametrize(
    ("net", "chosen", "expected"),
    [
        ("union-pro-2", "gray", (0.9, 0.8, "gray")),
        ("jasper-depth", "canny", (0.6, 1.0, "depth")),
        ("jasper-depth", "none", (0.6, 1.0, "none")),
        ("union-pro", "blur", (0.5, 1.0, "blur")),
    ],
)
def test_choosing_a_controlnet_sets_its_scale_end_and_map(net, chosen, expected):
    assert _advice_for_net(net, "", chosen, "flux") == expected
