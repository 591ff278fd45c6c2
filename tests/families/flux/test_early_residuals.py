"""A ControlNet beside the transformer's first blocks, and blocks that feed nothing."""

import diffusers
import pytest
import torch

from shardstudio.families.flux.runtime import early_residuals
from shardstudio.runtime import virtual
from shardstudio.runtime.virtual import StreamRace, streams
from tests import jobs, tiny
from tests.runtime.runners import started

BESIDE = {"control_beside": True}


@pytest.mark.parametrize(
    "nets", [("plain",), ("xlabs",), ("singles",), ("union",), ("singles", "singles")], ids=str
)
def test_the_picture_is_exactly_that_of_one_card(models, nets):
    controls = (
        jobs.control(mode=1, end=0.7),
        jobs.control(mode=2, image=tiny.picture(seed=2), scale=1.3, start=0.3),
    )
    expected = started(models, nets=nets).draw(controls=controls, steps=3)
    for via_host in (False, True):
        flux = started(models, nets=nets, cards=3, mode=BESIDE, via_host=via_host)
        assert jobs.difference(flux.draw(controls=controls, steps=3), expected) == 0, via_host


def test_a_residual_that_is_sent_before_it_is_ready_is_caught(models, monkeypatch):
    flux = started(models, cards=2, mode=BESIDE)
    output = early_residuals._Output
    monkeypatch.setattr(early_residuals, "_Output", lambda made, _: output(made, streams.Event()))
    with pytest.raises(StreamRace):
        flux.draw()


@pytest.mark.links
def test_blocks_whose_residuals_no_block_takes_do_not_run(models, tmp_path):
    """The small transformer has four single blocks. It reads four of this net's six."""
    (tmp_path / "flux").symlink_to(models / "flux")
    flops = []
    for singles in (4, 6):
        config = tiny.FLUX | {"num_layers": 2, "num_single_layers": singles}
        net = tiny.built(10, lambda config=config: diffusers.FluxControlNetModel(**config))
        net.save_pretrained(tmp_path / str(singles))
        made = started(tmp_path, nets=(str(singles),)).draw()
        flops.append(virtual.machine.cards[0].flops)
    pipe = tiny.quiet(diffusers.FluxControlNetPipeline(**tiny.flux_parts(), controlnet=net))
    assert jobs.difference(made, jobs.stock(pipe)) <= 1
    assert flops[0] == flops[1]
    with torch.no_grad():
        net.controlnet_single_blocks[3].weight.mul_(5)
    assert jobs.difference(made, jobs.stock(pipe)) > 1
