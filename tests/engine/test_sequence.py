"""Split tokens give stock diffusers' picture, on any cards and at any size."""

from dataclasses import replace

import diffusers
import pytest

from shardstudio.events import Cancelled, Done, Progress
from shardstudio.planning import MemorySaving, assumed
from shardstudio.planning.cost.graph import Mode
from shardstudio.planning.plan import dealt
from shardstudio.planning.search.builder import Builder
from shardstudio.requests.tasks import Lora
from tests import jobs, tiny
from tests.jobs import control, difference, pictures, stock
from tests.pipelines.cases import CASES


def unequal(*speeds):
    host = assumed([2**28] * len(speeds), "vgpu")
    pairs = zip(host.cards, speeds, strict=True)
    return replace(host, cards=tuple(replace(c, flops=c.flops * speed) for c, speed in pairs))


@pytest.fixture
def modulation_once(monkeypatch):
    """As on 24 GB cards. The small models would never need it."""
    monkeypatch.setattr(Builder, "_mode", lambda *_: Mode(modulation_once=True))


@pytest.fixture(params=[pytest.param("nccl", marks=pytest.mark.posix), "threads"])
def in_threads(request, monkeypatch):
    """The small models wait for Python, and so would never get threads."""

    def assemble(builder, strategy, groups, mode, _=None, real=Builder.assemble):
        return real(builder, strategy, groups, mode, request.param if len(groups[0]) > 1 else None)

    monkeypatch.setattr(Builder, "assemble", assemble)
    return request.param == "threads"


@pytest.mark.parametrize(
    ("count", "shares", "expected"),
    [(10, [1, 1], [5, 5]), (4096, [0.75, 0.25], [3071, 1025]), (3, [0.98, 0.01, 0.01], [1, 1, 1])],
)
def test_every_rank_gets_its_share_and_at_least_one(count, shares, expected):
    assert dealt(count, shares) == expected


def test_unequal_cards_at_any_size(engines, modulation_once, in_threads):
    """With too few tokens for the ranks, odd numbers of them, and VAE bands that hardly overlap."""
    engine, pipe = engines(host=unequal(1, 4, 2), strategy="sequence"), tiny.flux()
    for width, height in ((48, 80), (32, 16), (16, 640)):
        image = tiny.picture(width, height, seed=1)
        request = jobs.flux(size=(width, height), controls=(control(image=image),))
        expected = stock(pipe, width=width, height=height, control_image=image)
        assert difference(pictures(engine.submit(request))[0], expected) <= 1
    (loaded,) = engine.fleet.deployments
    assert len(loaded.groups[0].pids) == (1 if in_threads else 3)
    shares = {rank.home: rank.share for rank in loaded.plan.groups[0]}
    assert shares == pytest.approx({0: 1 / 7, 1: 4 / 7, 2: 2 / 7})
    assert loaded.plan.saving == MemorySaving.MODULATION_ONCE


@pytest.mark.parametrize("net", ["xlabs", "singles"])
def test_other_kinds_of_controlnet(engines, net):
    engine = engines(host=unequal(2, 1), strategy="sequence")
    made = pictures(engine.submit(jobs.flux(controls=(control(controlnet=net),))))
    assert difference(made[0], stock(tiny.flux(net))) <= 1


def test_a_union_net_with_two_controls_counts_each_mode_token_once(engines, models, tmp_path):
    net = tiny.attentive(tiny.controlnet("union", seed=10))
    net.controlnet_mode_embedder.weight.mul_(5)
    net.save_pretrained(tmp_path / "union")
    images = [tiny.picture(seed=1), tiny.picture(seed=2)]
    controls = tuple(
        control(controlnet=str(tmp_path / "union"), image=image, mode=2 * i, scale=1.5)
        for i, image in enumerate(images)
    )
    pipe = tiny.quiet(diffusers.FluxControlNetPipeline(**tiny.flux_parts(), controlnet=[net]))
    options = {"control_image": images, "controlnet_conditioning_scale": [1.5, 1.5]}
    options |= {"control_guidance_start": [0, 0], "control_guidance_end": [1, 1]}
    made = pictures(engines(3, strategy="sequence").submit(jobs.flux(controls=controls)))[0]
    assert difference(made, stock(pipe, control_mode=[0, 2], **options)) <= 1
    assert difference(made, stock(pipe, control_mode=[1, 3], **options)) > 2


def test_a_vae_in_float16_whose_variances_would_overflow(engines, tmp_path):
    vae = tiny.vae(shift_factor=0.1, scaling_factor=0.4, force_upcast=False)
    vae.decoder.up_blocks[1].resnets[0].conv1.weight.mul_(1500)
    vae.save_pretrained(tmp_path / "vae")
    request = jobs.flux(vae=str(tmp_path / "vae"))
    one, two = (
        pictures(engines(cards, strategy=strategy, dtype="float16").submit(request))[0]
        for cards, strategy in ((1, "stages"), (2, "sequence"))
    )
    assert difference(one, two) <= 2 < one.std()


def test_int8_with_loras_gives_one_cards_picture(engines, modulation_once, in_threads):
    loras = tuple(Lora(f"flux-lora-{number}.safetensors", number / 2) for number in (1, 2))
    one, two = (
        pictures(engines(host=host, strategy=strategy, int8=True).submit(jobs.flux(loras=loras)))[0]
        for host, strategy in ((unequal(1), "stages"), (unequal(2, 1), "sequence"))
    )
    assert difference(one, two) <= 2 < difference(one, jobs.usual())


def test_fill(engines):
    made = pictures(engines(strategy="sequence").submit(CASES["fill"].request))
    assert difference(made[0], CASES["fill"].stock()) <= 1


def test_the_ranks_skip_the_steps_that_one_card_skips(engines, modulation_once, in_threads):
    request = jobs.flux(steps=8)
    expected = pictures(engines(1, block_cache=0.3).submit(request))[0]
    engine = engines(host=unequal(3, 1), strategy="sequence", block_cache=0.3)
    assert difference(pictures(engine.submit(request))[0], expected) <= 1
    assert difference(expected, stock(tiny.flux(), num_inference_steps=8)) > 1
    every_skip = pictures(engines(1, block_cache=0.99).submit(request))[0]
    assert difference(expected, every_skip) > 1


def test_only_the_first_rank_holds_the_text_encoders_and_a_cancel_stops_all(engines, in_threads):
    engine = engines(strategy="sequence")
    job = engine.submit(jobs.flux(steps=100))
    for event in job.events():
        if isinstance(event, Progress) and event.stage == "Denoising" and event.done:
            engine.cancel(job)
    assert isinstance(event, Cancelled)
    assert difference(pictures(engine.submit(jobs.flux()))[0], jobs.usual()) <= 1
    assert isinstance(engine.last_done, Done)
    on_cards = [
        {cell.component for cell in cells if not cell.streamed}
        for report in engine.fleet.deployments[0].groups[0].reports
        for cells in report.cells
    ]
    assert on_cards[0] - on_cards[1] == {"text_encoder", "text_encoder_2"}
