"""What "fits" counts beside the tensors: workspaces, pools, host memory and the download."""

import json
from dataclasses import replace

import pytest

from shardstudio.checkpoints import Selection, describe, resolve
from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.checkpoints.hub.download import download
from shardstudio.checkpoints.loras.sizes import LoraSize
from shardstudio.engine import plans
from shardstudio.errors import DoesNotFit
from shardstudio.planning import PRESETS, Card, Host, Link, MemorySaving, Workload, assumed
from shardstudio.settings import Hardware
from shardstudio.units import GIB, MIB
from tests.planning import traced
from tests.planning.test_planner import FLUX, SDXL, planner


@pytest.mark.parametrize(("side", "least_mib"), [(1024, 2624), (1536, 5904)])
def test_decoding_is_budgeted_with_cudnns_workspace(side, least_mib):
    """The least that the fast engines need, in a model of the allocator."""
    pins = {"controlnet": 0, "transformer": 0, "vae": 1}
    gpu = planner(FLUX, "2x80GiB", side, strategy="stages", pin=pins).plan().gpus[1]
    assert gpu.peak_bytes - gpu.weights_bytes < 0.65 * least_mib * MIB
    assert 1 <= (gpu.needed_bytes - gpu.weights_bytes) / (least_mib * MIB) <= 1.15


def test_room_for_the_tensors_alone_is_not_enough():
    gpu = planner(SDXL, "24GiB").plan().gpus[0]
    savings = [
        planner(SDXL, assumed([GIB + n])).plan().saving for n in (gpu.needed_bytes, gpu.peak_bytes)
    ]
    assert savings == [MemorySaving.RESIDENT, MemorySaving.TEXT_STREAMED]


def test_each_picture_in_flight_has_a_pool_that_keeps_its_streamed_block():
    roomy = assumed([24 * GIB] * 2)
    streaming = planner(FLUX, "2x8GiB", strategy="stages").plan()
    one, three = (planner(FLUX, roomy, pictures=n).refit(streaming) for n in (1, 3))
    assert three.most_in_flight == 3
    for alone, shared in zip(one.gpus, three.gpus, strict=True):
        assert alone.waiting_bytes < alone.working_bytes - 200 * MIB
        assert shared.needed_bytes - alone.needed_bytes > 2 * (alone.waiting_bytes + 250 * MIB)


@pytest.mark.parametrize("cards", ["2x22731MiB", "3x16GiB", "24GiB,16GiB,12GiB"])
def test_a_batch_is_cut_so_that_a_second_pictures_pool_has_room(cards):
    plan = planner(FLUX, cards, pictures=8, prefer="throughput", strategy="stages").plan()
    assert (plan.saving, plan.most_in_flight >= 2) == (MemorySaving.RESIDENT, True)


def test_bfloat16_is_refused_on_a_card_that_emulates_it():
    host = Host((Card(0, "A10", 24 * GIB), Card(1, "T4", 15 * GIB, capability=(7, 5))))
    with pytest.raises(DoesNotFit, match=r"GPU 1 \(T4\) has 7.5.*float16 or float32"):
        planner(FLUX, host, dtype="bfloat16", strategy="sequence").plan()
    with pytest.raises(DoesNotFit, match=r"GPU 1 \(T4\) has 7.5"):
        planner(FLUX, host, dtype="bfloat16", gpus=(1,)).plan()
    with pytest.raises(DoesNotFit, match=r"GPU 1 \(T4\) has 7.5"):
        planner(FLUX, host, dtype="bfloat16", pin={"vae": 1}).plan()
    assert planner(FLUX, host, dtype="bfloat16").plan().cards_per_picture == 1


def with_ram(cards, gib):
    return replace(assumed([size * GIB for size in cards]), memory_bytes=int(gib * GIB))


def test_a_plan_that_would_get_its_worker_killed_is_refused():
    with pytest.raises(DoesNotFit, match=r"host memory and 1.0 GiB is available.*killed"):
        planner(SDXL, with_ram([24], 1)).plan()
    with pytest.raises(DoesNotFit, match="use the stages strategy"):
        planner(SDXL, with_ram([24, 24], 2), strategy="guidance").plan()
    with pytest.raises(DoesNotFit, match=r'switch "Store in fp8" \(--fp8\) off'):
        planner(FLUX, with_ram([8], 6), fp8=True).plan()


def test_a_small_host_gets_fewer_processes():
    def processes(gib):
        plan = planner(SDXL, with_ram([24] * 8, gib), pictures=8, prefer="throughput").plan()
        return sum(map(len, plan.groups))

    assert [processes(gib) for gib in (64, 8, 2)] == [8, 5, 1]


def test_streamed_weights_count_as_file_cache_and_a_lack_of_it_is_only_slow():
    roomy, small = (planner(FLUX, with_ram([12], gib), dtype="float16").plan() for gib in (64, 8))
    on_card = roomy.gpus[0].weights_bytes - 2 * 83_819_683  # the VAE is twice its file
    unused = 2 * (339_831_296 + 9_440_256)  # the ControlNet's last block, and its output layer
    assert roomy.host.cache_bytes + on_card + unused == 38_022_951_878
    assert roomy.host.private_bytes < 2 * GIB
    assert ["from the disk" in " ".join(plan.notes) for plan in (roomy, small)] == [False, True]
    assert "much slower" in " ".join(small.notes)
    enough_for_steps = planner(FLUX, with_ram([12], 20), dtype="float16").plan()
    assert "from the disk for each new prompt" in " ".join(enough_for_steps.notes)


def test_plan_prints_host_memory_and_the_download(cli, hub):
    hub.down = True
    arguments = ("plan", "flux", "--assume-gpus", "2x12GiB")
    plan, text = json.loads(cli(*arguments, "--json")[1]), cli(*arguments)[1]
    assert plan["download_bytes"] == 38_022_951_878
    assert plan["host_bytes"] > plan["host_cache_bytes"] > 14 * GIB
    assert all(
        0 < g["workspace_bytes"] <= g["budget_bytes"] - g["peak_bytes"] for g in plan["gpus"]
    )
    assert "Host memory: an estimated" in text
    assert "Download: 38.0 GB" in text


def test_what_is_cached_is_not_counted_as_a_download(hub, models):
    def size(selection):
        return plans.download_size(planner(describe(selection), "24GiB", side=64))

    files = hub.add("someone/sdxl", models / "inpaint")
    own = Selection("someone/sdxl")
    assert size(own) >= sum(len(data) for name, data in files.items() if "safetensors" in name) > 0
    stack = resolve(own)
    download([*stack.networks.values(), *stack.helpers.values()], lambda *_: None)
    assert size(own) == 0

    files = hub.add(CATALOG["sdxl-inpaint"].repo, models / "inpaint")
    listed = Selection("sdxl-inpaint")
    before = size(listed)
    download([resolve(listed).networks["unet"]], lambda *_: None)
    assert before - size(listed) == len(files["unet/diffusion_pytorch_model.safetensors"])


def test_each_pair_and_each_host_link_has_its_own_speed():
    host = assumed([24 * GIB] * 3)
    pairs = {(a, b): Link(True, 1e8 if 2 in (a, b) else 2e10) for a in range(3) for b in range(3)}
    host = replace(host, links=pairs)
    plans = [planner(FLUX, host, gpus=gpus).plan() for gpus in ((0, 1), (0, 2))]
    assert [(plan.strategy, plan.in_threads) for plan in plans] == [
        ("sequence", False),
        ("sequence", True),
    ]
    narrow = replace(host.cards[2], pinned_bytes_per_second=1e8)
    host = replace(host, cards=(*host.cards[:2], narrow))
    assert planner(FLUX, host, gpus=(0, 2)).plan().strategy == "stages"
    cards = (Card(0, "x", 12 * GIB), Card(1, "x", 12 * GIB, host_bytes_per_second=1e9))
    quick, slow = (planner(FLUX, Host(cards), gpus=(i,)).plan().picture_seconds for i in (0, 1))
    assert slow > 2 * quick


def test_a_timed_collective_overrules_the_copies():
    host = PRESETS["a100x4"]
    slow = replace(host, collectives={frozenset({0, 1}): 3e9})
    plans = [planner(FLUX, each, gpus=(0, 1)).plan() for each in (host, slow)]
    assert [bool(plan.collective_groups) for plan in plans] == [True, False]


def test_a_lora_on_one_block_weighs_on_that_blocks_card_alone():
    def weights(loras):
        work, hardware = Workload(1024, 1024, loras=loras), Hardware(strategy="stages")
        plan = traced.planner(FLUX, work, assumed([40 * GIB] * 2), hardware).plan()
        return [gpu.component_bytes["transformer"] for gpu in plan.gpus]

    plain = weights({})
    one_block = {"transformer.transformer_blocks.0": LoraSize(10**8)}
    assert weights(one_block) == [plain[0] + 2 * 10**8, plain[1]]
