"""Fused layers give diffusers' values, and a kernel that fails on a card is not used there."""

import copy
from dataclasses import replace

import pytest
import torch

from shardstudio.cli import doctor
from shardstudio.engine.fleet.measurements import Measurements
from shardstudio.events import Done, Notice, Saved
from shardstudio.planning import Card, Host
from shardstudio.planning.cost.profile import Subject
from shardstudio.runtime import kernels
from shardstudio.runtime.families import network_of
from shardstudio.runtime.kernels import selftest
from shardstudio.runtime.network import Example
from shardstudio.settings import Hardware, log_file
from tests import jobs, tiny

HOST = Host(tuple(Card(i, "card", 2**28, uuid=str(i)) for i in range(2)), "vgpu")
MODELS = {
    "flux": lambda: tiny.flux_parts()["transformer"],
    "controlnet": lambda: tiny.controlnet("singles"),
    "klein": lambda: tiny.klein_parts()["transformer"],
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "plain"])
def test_a_fused_model_equals_stock_up_to_rounding(monkeypatch, name, is_fused):
    exact, generator = MODELS[name](), torch.Generator().manual_seed(0)
    for key, weight in exact.named_parameters():
        if ".attn.norm_" in key:  # they start at one, and so could be mixed up
            weight.uniform_(0.5, 4, generator=generator)
    network, subject = network_of(type(exact).__name__), Subject("", "", "float32", text_tokens=5)
    shapes = network.arguments(exact, Example(subject, 3, 4))
    arguments = {
        key: torch.rand(like.shape, generator=generator) * (9 if "ids" in key else 1)
        for key, like in shapes.items()
        if like is not None
    }

    def error(dtype, fuse):
        model = copy.deepcopy(exact).to(dtype)
        if fuse:
            network.fuse(model)
        cast = {k: v if "ids" in k else v.to(dtype) for k, v in arguments.items()}
        made, expected = (m(**a).to_tuple()[-1][-1] for m, a in ((model, cast), (exact, arguments)))
        return ((made - expected).norm() / expected.norm()).item()

    for kernel in () if is_fused else kernels.KERNELS:
        monkeypatch.setitem(vars(kernel), "unused_on", {torch.device("cpu")})
    assert error(torch.float32, fuse=True) < 1e-5
    for dtype in (torch.bfloat16, torch.float16):
        assert error(dtype, fuse=True) < 1.5 * error(dtype, fuse=False)


def raising(*_):
    raise RuntimeError("CUDA error: no kernel image is available")


@pytest.mark.parametrize("kernel", kernels.KERNELS, ids=lambda kernel: kernel.name)
def test_the_self_test_passes_a_sound_kernel_and_names_each_fault(machine, kernel):
    def fault(fused):
        return selftest.fault_of(
            replace(kernel, fused=fused), torch.device("vgpu:0"), torch.float16
        )

    def with_a_workspace(*args):
        held = torch.empty(2**22, dtype=torch.uint8, device="vgpu:0"), kernel.fused(*args)
        return held[1]

    assert fault(kernel.fused) is None and fault(with_a_workspace) is None
    assert "differs from plain torch by 10%" in fault(lambda *args: kernel.fused(*args).mul_(1.1))
    assert "by nan%" in fault(lambda *args: kernel.fused(*args).mul_(torch.nan))
    assert "no kernel image" in fault(raising)
    assert "no compiled code" in fault(lambda *args: torch.stack([kernel.fused(*args)] * 5)[0])


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_a_full_card_is_no_fault_of_a_kernel(machine, words):
    def without_room(*_):
        raise RuntimeError(words)

    kernel = replace(kernels.int8_linear, fused=without_room)
    with pytest.raises(RuntimeError, match=words):
        selftest.fault_of(kernel, torch.device("vgpu:0"), torch.float16)


WRONG_ON_GPU_1 = """
from shardstudio.runtime import kernels
fields = vars(kernels.modulated_norm)
fields["fused"] = lambda x, *more, f=fields["fused"]: f(x, *more).mul_(1 + (x.device.index == 1))
"""


def test_a_worker_leaves_out_a_wrong_kernel_and_the_plan_and_the_log_say_so(engines, in_workers):
    in_workers(WRONG_ON_GPU_1)
    engine = engines(host=HOST)
    events = list(engine.submit(jobs.flux()).events())
    assert isinstance(events[-1], Done), events[-1]
    (saved,) = (event for event in events if isinstance(event, Saved))
    words = "The kernel adaln failed its test on GPU 1, and is not used there"
    assert any(words in event.text for event in events if isinstance(event, Notice))
    assert jobs.difference(jobs.pixels(saved.path), jobs.usual()) <= 1
    assert sum(words in note for note in engine.fleet.deployments[0].plan.notes) == 1
    assert "The kernel adaln fails on GPU 1" in log_file().read_text()


@pytest.mark.measures
def test_measuring_finds_it_too_and_times_int8(in_workers, nvml, empty_cache):
    nvml()
    in_workers(WRONG_ON_GPU_1)
    Measurements(HOST, 60).measure(Hardware())
    host = Measurements(HOST, 60).applied_to(HOST)
    assert [[name for name, _ in card.failed_kernels] for card in host.cards] == [[], ["adaln"]]
    assert host.cards[0].int8_share != Card.int8_share
    lines = list(doctor._cards(host, doubted=()))
    assert [text[:44] for text, is_sound in lines if not is_sound] == [
        "The kernel adaln failed its test on GPU 1, a"
    ]
    assert "TOPS in int8" in lines[0][0]
