import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from shardstudio.checkpoints import Selection, formats, resolve
from shardstudio.errors import StopRequested
from shardstudio.planning import Workload, assumed
from shardstudio.requests.tasks import Lora
from shardstudio.runtime.devices import DeviceLocks
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.runtime.weights import offload
from shardstudio.runtime.weights.prefetch import Cycle
from shardstudio.runtime.weights.upload import Staging
from shardstudio.settings import Hardware
from tests import jobs, tiny
from tests.planning import traced
from tests.planning.counting import LoneRank


@pytest.mark.parametrize("storage", ["streamed", "fp8"])
def test_a_picture_cancelled_before_a_block_leaves_the_one_in_that_block_alone(machine, storage):
    device, inside, go_on = torch.device("vgpu:0"), threading.Event(), threading.Event()
    block = nn.Sequential(nn.Identity(), nn.Linear(4, 4, bias=False)).requires_grad_(False)
    if storage == "fp8":
        block.to(device, torch.float8_e4m3fn)
    expected = block[1].weight.cpu().float().sum(dim=1)
    block[0].register_forward_hook(lambda *_: (inside.set(), go_on.wait(60))[0])
    locks = DeviceLocks({0: device})
    locks.guard(block, 0)
    visits = offload.Visits(device, torch.float32, formats.chosen(Hardware(fp8=True)))
    cycle = Cycle([block], visits.absent, repeats=True) if storage == "streamed" else None
    visits.for_each_call(block, cycle)

    def draw(stop):
        with locks.picture(stop):
            return block(torch.ones(4, device=device)).cpu()

    cancelled = threading.Event()
    cancelled.set()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(draw, None)
        inside.wait(60)
        with pytest.raises(StopRequested):
            draw(cancelled)
        go_on.set()
        torch.testing.assert_close(first.result(), expected)


@pytest.mark.parametrize("shape", [(), (100,), (37, 5), (9, 2, 3, 3), (2, 3, 50)])
def test_staging_sends_any_tensor_in_parts_through_the_same_buffers(shape):
    source = torch.randn(*shape, 2).bfloat16()[..., 0]  # not contiguous
    target = torch.zeros(shape)
    Staging([torch.empty(40, dtype=torch.uint8) for _ in range(2)]).copy(target, source)
    assert torch.equal(target, source.float())


def mapped_ranges():
    maps = Path("/proc/self/maps").read_text().splitlines()
    lines = [line.split() for line in maps if line.endswith(".safetensors")]
    return [(range(*(int(end, 16) for end in line[0].split("-"))), line[1]) for line in lines]


@pytest.mark.parametrize(
    ("dtype", "strategy"), [("float32", "stages"), ("float16", "stages"), ("float16", "tensor")]
)
@pytest.mark.posix
def test_streamed_weights_stay_in_their_file_and_give_the_resident_picture(
    models, tmp_path, dtype, strategy
):
    for file in shutil.copytree(models / "flux", tmp_path / "flux").rglob("*.safetensors"):
        save_file({key: value.bfloat16() for key, value in load_file(file).items()}, file)
    stack = resolve(Selection(str(tmp_path / "flux"), (str(models / "plain"),)))
    host, hardware = assumed([2**28] * 2, "vgpu"), Hardware(strategy=strategy, dtype=dtype)
    resident = traced.planner(stack, Workload(32, 32), host, hardware).plan()
    names = frozenset(p.name for p in resident.pieces if p.is_block or "text" in p.component)
    ranks = tuple(replace(rank, streamed=names) for rank in resident.groups[0])
    request = jobs.flux(size=(32, 32), loras=(Lora(str(models / "flux-lora-1.safetensors")),))
    made = []
    for plan in (resident, replace(resident, groups=(ranks,))):
        pipeline = PlannedPipeline(stack, plan, host, hardware)
        pipeline.load(LoneRank(plan) if plan.divided else None)
        made.append(jobs.pixels(jobs.call(pipeline, jobs.draw(request, stack))))
    assert (jobs.difference(*made), made[0].std() > 1) == (0, True)

    layers = [
        layer
        for name in stack.networks
        if name != "controlnet"
        for layer in pipeline.networks.models[name].modules()
    ]
    kept = [
        part
        for layer in layers
        for parts in vars(layer).get(offload._STREAMED, {}).values()
        for part in parts
    ]
    ranges = mapped_ranges()
    modes = {
        next((mode for span, mode in ranges if part.data_ptr() in span), None) for part in kept
    }
    assert ({part.dtype for part in kept}, modes) == ({torch.bfloat16}, {"r--s"})


def test_a_loras_norm_weights_reach_streamed_blocks_and_leave_again(models, tmp_path):
    lora = load_file(models / "flux-lora-1.safetensors")
    norm = "transformer_blocks.0.attn.norm_q.weight"
    changed = 20 * tiny.flux().transformer.get_parameter(norm).detach()
    save_file(lora | {f"transformer.{norm}": changed}, tmp_path / "norm.safetensors")
    stack = resolve(Selection(str(models / "flux"), (str(models / "plain"),)))
    host, hardware = assumed([2**28], "vgpu"), Hardware(strategy="stages")
    resident = traced.planner(stack, Workload(32, 32), host, hardware).plan()
    blocks = frozenset(piece.name for piece in resident.pieces if piece.is_block)
    streamed = replace(resident, groups=((replace(resident.groups[0][0], streamed=blocks),),))
    made = []
    for plan in (resident, streamed):
        pipeline = PlannedPipeline(stack, plan, host, hardware)
        pipeline.load()
        for file in (tmp_path / "norm.safetensors", models / "flux-lora-1.safetensors"):
            request = jobs.flux(size=(32, 32), loras=(Lora(str(file)),))
            made.append(jobs.pixels(jobs.call(pipeline, jobs.draw(request, stack))))
    assert jobs.difference(made[0], made[2]) == jobs.difference(made[1], made[3]) == 0
    assert jobs.difference(made[0], made[1]) > 1
