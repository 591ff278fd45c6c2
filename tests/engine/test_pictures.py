"""Every strategy, with every feature, gives stock diffusers' picture."""

import functools
import re
from pathlib import Path
from typing import get_args

import diffusers
import pytest
import torch

from shardstudio.checkpoints import Selection, describe
from shardstudio.engine.fleet import profiles
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.events import Notice, Progress
from shardstudio.pipelines.pipeline import no_map
from shardstudio.planning import MemorySaving, assumed
from shardstudio.planning.strategies import STRATEGIES, Feature
from shardstudio.requests.tasks import InpaintRequest, Lora
from shardstudio.settings import Hardware, Settings
from tests import jobs, tiny
from tests.jobs import control, difference, ending, pictures, stock

CASES = [
    (kind, s)
    for kind, others in (("flux", ["guidance"]), ("inpaint", ["tensor", "sequence"]))
    for s in STRATEGIES
    if s not in others
]
SAMPLERS = InpaintRequest.options()["sampler"].choices
ONE_EACH = [
    ("flux", "stages"),
    ("flux", "replicas"),
    ("inpaint", "guidance"),
    ("flux", "sequence"),
    ("flux", "tensor"),
]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def with_loras(kind, weights):
    pipe = getattr(tiny, kind)()
    loras = [tiny.lora(pipe, seed) for seed in (1, 2)]
    for index, lora in enumerate(loras[: len(weights)]):
        pipe.load_lora_weights(lora, adapter_name=f"a{index}")
    if weights:
        pipe.set_adapters([f"a{i}" for i in range(len(weights))], list(weights))
    request = getattr(jobs, kind)(
        loras=tuple(Lora(f"{kind}-lora-{i + 1}.safetensors", w) for i, w in enumerate(weights))
    )
    return pipe, request


@functools.cache
def stock_with_loras(kind, weights):
    pipe, request = with_loras(kind, weights)
    return stock(pipe), request


def pids(engine):
    return [
        pid for loaded in engine.fleet.deployments for group in loaded.groups for pid in group.pids
    ]


@pytest.mark.parametrize(("kind", "strategy"), CASES)
def test_a_batch_equals_stock_diffusers(engines, kind, strategy):
    engine = engines(4, strategy=strategy)
    made = pictures(engine.submit(getattr(jobs, kind)(count=4, seed=7)))
    assert [difference(p, jobs.usual(kind, 7 + i)) <= 1 for i, p in enumerate(made)] == [True] * 4
    assert difference(made[0], made[1]) > 10
    assert engine.fleet.deployments[0].plan.strategy == strategy
    assert sorted(engine.last_done.busy_seconds) == [0, 1, 2, 3]


@pytest.mark.spawns
def test_a_spawned_worker_draws_the_same(engines):
    request, host = jobs.flux(), assumed([2**28], "cpu")
    expected = pictures(engines(1).submit(request))[0]
    assert difference(pictures(engines(host=host).submit(request))[0], expected) <= 1


def test_replicas_and_pictures_in_flight_are_identical_to_one_at_a_time(engines):
    request = jobs.flux(count=6)
    alone = pictures(engines(1).submit(request))
    for strategy in ("stages", "replicas"):
        made = pictures(engines(3, strategy=strategy).submit(request))
        assert [difference(a, b) for a, b in zip(alone, made, strict=True)] == [0] * 6


@pytest.mark.parametrize(("kind", "strategy"), [*ONE_EACH, ("inpaint", "stages")])
def test_loras_stack_reweight_and_unload_without_a_reload(engines, kind, strategy):
    engine, workers, made = engines(strategy=strategy), set(), []
    for weights in ((1.0, 0.5), (0.2, 1.0), (1.0,), ()):
        expected, request = stock_with_loras(kind, weights)
        made += pictures(engine.submit(request))
        assert difference(made[-1], expected) <= 1
        workers.add(tuple(pids(engine)))
    assert len(workers) == 1
    assert min(difference(made[i], made[i + 1]) for i in range(3)) > 2


@pytest.mark.parametrize(("kind", "strategy"), ONE_EACH)
def test_fp8_storage_equals_rounding_the_weights(engines, kind, strategy):
    engine = engines(strategy=strategy, fp8=True)
    pipe, request = with_loras(kind, (1.0,))
    unrounded, made = stock_with_loras(kind, (1.0,))[0], pictures(engine.submit(request))[0]
    for piece in (piece for piece in engine.fleet.deployments[0].plan.pieces if piece.is_block):
        for path in piece.paths:
            for name, weight in (
                getattr(pipe, piece.component).get_submodule(path).named_parameters()
            ):
                if weight.dim() > 1 and "lora_" not in name:
                    weight.copy_(weight.to(torch.float8_e4m3fn))
    assert difference(made, rounded := stock(pipe)) <= 1
    assert abs(made - rounded).mean() < abs(made - unrounded).mean() / 5


@pytest.mark.parametrize(("kind", "strategy"), ONE_EACH)
def test_streaming_from_host_memory(engines, models, kind, strategy):
    stack = describe(Selection(str(models / kind), (str(models / "plain"),) * (kind == "flux")))
    expected, request = stock_with_loras(kind, (1.0,))
    work = Resolver(Settings(models_dir=models)).resolve(request, True, no_map).work

    def plan(cap):
        host, hardware = assumed([2**28] * 2, "vgpu"), Hardware(strategy=strategy, cap=cap)
        return profiles.planner(stack, work, host, hardware).plan()

    roomy = plan({}).gpus
    caps = (
        {gpu.index: gpu.working_bytes + gpu.weights_bytes * percent // 100 for gpu in roomy}
        for percent in range(90, 0, -5)
    )
    prefix = f"{stack.denoiser}."
    cap = next(c for c in caps if any(n.startswith(prefix) for n in plan(c).groups[0][0].streamed))
    engine = engines(strategy=strategy, cap=cap)
    assert difference(pictures(engine.submit(request))[0], expected) <= 1
    loaded = engine.fleet.deployments[0]
    assert loaded.plan.saving == MemorySaving.BLOCKS_STREAMED
    assert any(
        c.streamed and c.component == stack.denoiser for c in loaded.groups[0].reports[0].cells[0]
    )


@pytest.mark.parametrize(("kind", "strategy"), ONE_EACH[:-1])
def test_compiled_blocks(engines, in_workers, tmp_path, kind, strategy):
    # Dynamo traces as it would for a GPU; generating C++ for the CPU would take minutes.
    in_workers(
        "import functools, pathlib, torch\n"
        "def backend(graph, inputs):\n"
        f"    pathlib.Path({str(tmp_path / 'traced')!r}).touch()\n"
        "    return graph\n"
        "torch.compile = functools.partial(torch.compile, backend=backend)\n"
    )
    engine = engines(host=assumed([2**28] * 2, "cpu"), strategy=strategy, compile=True)
    assert difference(pictures(engine.submit(getattr(jobs, kind)()))[0], jobs.usual(kind)) <= 1
    assert (tmp_path / "traced").exists()


@pytest.mark.parametrize("strategy", ["stages", "replicas"])
def test_block_caching_changes_the_picture_only_when_it_skips(engines, strategy):
    request, exact = jobs.flux(steps=5, count=2), stock(tiny.flux(), num_inference_steps=5)
    never = pictures(engines(strategy=strategy, block_cache=1e-9).submit(request))
    engine = engines(strategy=strategy, block_cache=0.9)
    first, again = (pictures(engine.submit(r))[0] for r in (request, jobs.flux(steps=5)))
    assert difference(never[0], exact) <= 1 < difference(first, exact)
    assert difference(first, again) == 0
    assert abs(first - exact).mean() < abs(never[1] - exact).mean()


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (
            "flux",
            {"strategy": "tensor", "block_cache": 0.1},
            'tensor strategy cannot be used with "First-block caching" (--block-cache)',
        ),
        (
            "flux",
            {"strategy": "replicas", "pin": {"vae": 0}},
            'replicas strategy cannot be used with "Pins" (--pin)',
        ),
        ("flux", {"strategy": "guidance"}, "not for FLUX.1, whose guidance has no halves"),
        ("inpaint", {"strategy": "tensor"}, "for FLUX.1 only"),
        ("inpaint", {"strategy": "sequence"}, "not for SDXL. Use auto or guidance"),
        ("flux", {"compile": True}, "no compiler"),
    ],
)
def test_what_cannot_work_is_refused_by_name(engines, kind, options, words):
    result = ending(engines(**options).submit(getattr(jobs, kind)()))
    assert result.bad_input
    assert words in result.message


def test_the_documented_table_is_the_enforced_one():
    page = (Path(__file__).parents[2] / "docs/speed.md").read_text("utf-8")
    assert f"| Strategy | {' | '.join(get_args(Feature))} |" in page
    for strategy in STRATEGIES:
        cells = (
            "no" if STRATEGIES[strategy].refusal(feature) else "yes"
            for feature in get_args(Feature)
        )
        assert f"| `{strategy}` | {' | '.join(cells)} |" in page


@pytest.mark.parametrize("net", ["xlabs", "union", "singles"])
def test_every_kind_of_controlnet(engines, net):
    made = pictures(engines(3).submit(jobs.flux(controls=(control(controlnet=net, mode=1),))))
    assert difference(made[0], stock(tiny.flux(net))) <= 1


@pytest.mark.parametrize(
    "windows", [((0, 1), (0, 1)), ((0.5, 1), (0, 0.75)), ((0, 0.25), (0.25, 0.5))]
)
def test_two_controls_each_keep_their_own_settings(engines, windows):
    images, (starts, ends) = (
        [tiny.picture(seed=1), tiny.picture(seed=2)],
        zip(*windows, strict=True),
    )
    controls = tuple(
        control(
            controlnet="union",
            image=images[i],
            mode=2 * i,
            scale=0.5 + i,
            start=starts[i],
            end=ends[i],
        )
        for i in (0, 1)
    )
    pipe = diffusers.FluxControlNetPipeline(
        **tiny.flux_parts(), controlnet=[tiny.controlnet("union", seed=10)]
    )
    expected = stock(
        tiny.quiet(pipe),
        num_inference_steps=4,
        control_image=images,
        control_mode=[0, 2],
        controlnet_conditioning_scale=[0.5, 1.5],
        control_guidance_start=list(starts),
        control_guidance_end=list(ends),
    )
    assert (
        difference(pictures(engines().submit(jobs.flux(controls=controls, steps=4)))[0], expected)
        <= 1
    )


@pytest.mark.parametrize(
    ("second", "words"), [("xlabs", "XLabs"), ("singles", "numbers of blocks")]
)
def test_controlnets_that_cannot_mix_are_refused(engines, second, words):
    with pytest.raises(BadInput, match=words):
        engines().submit(jobs.flux(controls=(control(), control(controlnet=second))))


def test_a_union_net_needs_a_mode_and_takes_it_from_the_map(engines):
    engine = engines()
    with pytest.raises(BadInput, match=r"control mode is missing.*2 depth"):
        engine.submit(jobs.flux(controls=(control(controlnet="union"),)))
    for kind, mode in (("gray", 5), ("soft-edge", 0), ("line-art", 0)):
        order = engine.resolver.resolve(
            jobs.flux(controls=(control(controlnet="union", preprocess=kind),)), True, no_map
        )
        assert order.request.controls[0].mode == mode


def test_four_channel_unets_another_vae_and_no_guidance(engines):
    pipe = tiny.inpaint(4)
    pipe.vae = tiny.vae(seed=30, force_upcast=False)
    made = pictures(
        engines(strategy="guidance").submit(jobs.inpaint(model="sdxl", vae="vae", guidance=1))
    )
    assert difference(made[0], stock(pipe, guidance_scale=1)) <= 1


def test_each_sampler_draws_with_previews_that_change_nothing(engines):
    engine, made = engines(), {}
    for sampler in SAMPLERS:
        made[sampler] = pictures(
            engine.submit(jobs.inpaint(sampler=sampler, steps=5), previews=True)
        )[0]
    pipe = tiny.inpaint()
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)
    assert difference(made["euler-a"], stock(pipe, num_inference_steps=5)) <= 1
    assert (
        len({picture.tobytes() for picture in made.values()}) == len(SAMPLERS) - 1
    )  # euler is the default


def test_a_long_prompt_is_reported_and_steps_are_counted(engines):
    events = list(
        engines().submit(jobs.flux(prompts=("long " * 9,), steps=3), previews=True).events()
    )
    assert any(re.search(r"cut short.*first 16", e.text) for e in events if isinstance(e, Notice))
    steps = [e for e in events if isinstance(e, Progress) and e.stage == "Denoising"]
    assert (steps[-1].done, steps[-1].total) == (3, 3)
    assert any(event.preview and event.preview.size == (4, 4) for event in steps)


def test_a_lora_for_another_model_costs_only_its_job(engines):
    engine = engines()
    pictures(engine.submit(jobs.flux()))
    workers = pids(engine)
    with pytest.raises(BadInput, match=r"inpaint-lora-1\.safetensors was made for another model"):
        engine.submit(jobs.flux(loras=(Lora("inpaint-lora-1.safetensors"),)))
    assert difference(pictures(engine.submit(jobs.flux()))[0], jobs.usual()) <= 1
    assert pids(engine) == workers


@pytest.mark.parametrize("kind", ["flux", "inpaint"])
def test_float16_keeps_the_parts_that_overflow_in_float32(engines, kind):
    engine = engines(dtype="float16")
    assert pictures(engine.submit(getattr(jobs, kind)()))[0].std() > 1
    loaded = engine.fleet.deployments[0]
    held = sum(cell.size_bytes for cell in loaded.groups[0].reports[0].cells[0])
    assert loaded.plan.dtypes["vae"] == "float32"
    assert held == sum(gpu.weights_bytes for gpu in loaded.plan.gpus)
