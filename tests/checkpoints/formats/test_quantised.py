"""GGUF, fp8 and NF4 files stay packed, and give the picture of the values that they stand for."""

import functools
from dataclasses import replace

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers

from shardstudio.checkpoints import Selection, describe, resolve
from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.checkpoints.formats import FORMATS, GGUF, quantised
from shardstudio.checkpoints.hub.download import download_bytes
from shardstudio.errors import DoesNotFit
from shardstudio.models.network import Blocks
from shardstudio.planning import Workload, assumed, named_host
from shardstudio.planning.cost.graph import Mode
from shardstudio.protocol import Load
from shardstudio.requests.tasks import Lora
from shardstudio.runtime import virtual
from shardstudio.runtime.loras import layers
from shardstudio.runtime.weights import formats
from shardstudio.runtime.weights.packed import PackedLinear
from shardstudio.settings import Hardware
from shardstudio.worker.runner import Runner
from tests import jobs, tiny
from tests.checkpoints import originals
from tests.checkpoints.loras import trainers
from tests.checkpoints.originals import original_flux, save
from tests.planning import traced
from tests.planning.counting import SILENT

FORMS = ("gguf", "fp8", "scaled", "scaled, newer names", "nf4", "nf4, nested", "nvfp4", "mxfp8")


def wide_flux(**depth):
    """Wide enough for two ranks to share blocks of 64 values."""
    depth = {"num_layers": 2, "num_single_layers": 2} | depth
    parts = tiny.flux_parts(num_attention_heads=16, joint_attention_dim=128, **depth)
    config = parts["text_encoder_2"].config.to_dict() | {"d_model": 128, "d_ff": 128, "d_kv": 32}
    parts["text_encoder_2"] = tiny.built(
        2, lambda: transformers.T5EncoderModel(transformers.T5Config(**config))
    )
    return tiny.quiet(diffusers.FluxPipeline(**parts))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For a form: the paths of a transformer and a T5, and a pipeline with their values."""
    folder = tmp_path_factory.mktemp("quantised")

    def t5_names(state):
        return {key: value for key, value in state.items() if "embed_tokens" not in key}

    def make(form, **depth):
        pipe, paths = wide_flux(**depth), {}
        for field, model, to_original in (
            ("model", pipe.transformer, original_flux),
            ("text_encoder_2", pipe.text_encoder_2, t5_names),
        ):
            path = folder / f"{form}-{field}.{'gguf' if form == 'gguf' else 'safetensors'}"
            if form == "gguf":
                if field != "model":
                    to_original = lambda state: originals.t5_for_gguf(t5_names(state))  # noqa: E731
                forms = ["Q8_0", "Q4_0", "F16", "Q5_1", "BF16"]
                meant = originals.write_gguf(to_original(model.state_dict()), path, forms)
            else:
                stored, meant = originals.quantised(to_original(model.state_dict()), form)
                save(stored, path)
            originals.load_original(model, to_original, meant)
            paths[field] = str(path)
        return paths, pipe

    return make


def stock(pipe):
    generator = torch.Generator().manual_seed(0)
    options = {"width": 32, "height": 32, "max_sequence_length": 16, "generator": generator}
    return jobs.pixels(pipe("a cat", num_inference_steps=2, **options).images[0])


def with_lora(pipe, folder):
    """One update of each kind in turn, merged into the pipeline."""
    state = original_flux(pipe.transformer.state_dict())
    tensors, merged = trainers.trained(state, "blocks", "lora_unet_", trainers.MIXED, 0.7)
    originals.load_original(pipe.transformer, original_flux, merged)
    return (Lora(str(save(tensors, folder / "lora.safetensors")), 0.7),)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("streams", [False, True], ids=["resident", "streamed"])
def test_each_form_draws_and_takes_the_bytes_that_were_planned(
    files, models, tmp_path, form, streams
):
    paths, pipe = files(form)
    stack = resolve(Selection(base=str(models / "flux"), **paths))
    host, hardware = assumed([2**28] * 2, "vgpu"), Hardware(strategy="stages")
    planner = traced.planner(stack, Workload(32, 32, controls=0, guided=False), host, hardware)
    plan = planner.plan()
    if streams:
        streamed = [p.name for p in plan.pieces if p.is_block or p.component == "text_encoder_2"]
        rank = replace(plan.groups[0][0], streamed=frozenset(streamed[::2]))
        plan = planner.refit(replace(plan, groups=((rank,),), mode=Mode(modulation_once=True)))
    runner = Runner(Load(stack, host, hardware, plan))
    runner.start(SILENT)
    cards = [virtual.machine.cards[gpu.index] for gpu in plan.gpus]
    planned, held = (
        sum(gpu.weights_bytes for gpu in plan.gpus),
        sum(c.allocated_bytes for c in cards),
    )
    assert held == pytest.approx(planned, rel=0.02)
    assert held < 0.45 * 4 * sum(planner.parameters.values())
    virtual.machine.reset_counters()

    def drawn(**options):
        task = jobs.draw(jobs.flux(size=(32, 32), controls=(), **options), stack)
        return jobs.pixels(runner.run(task, SILENT).image)

    assert jobs.difference(plain := drawn(), stock(pipe)) <= 1
    assert all(
        card.peak_bytes <= gpu.peak_bytes for card, gpu in zip(cards, plan.gpus, strict=True)
    )
    made = drawn(loras=with_lora(pipe, tmp_path))
    assert jobs.difference(made, stock(pipe)) <= 1 < jobs.difference(made, plain)


@pytest.mark.parametrize(
    ("form", "hardware"),
    [
        ("gguf", {"strategy": "tensor"}),
        ("nf4", {"strategy": "tensor"}),
        ("scaled", {"strategy": "tensor", "fp8": True}),
        ("gguf", {"strategy": "sequence"}),
    ],
)
def test_ranks_share_packed_weights_and_their_loras(engines, files, tmp_path, form, hardware):
    paths, pipe = files(form)
    loras = with_lora(pipe, tmp_path)
    request = jobs.flux(base="flux", controls=(), size=(32, 32), loras=loras, **paths)
    (made,) = jobs.pictures(engines(**hardware).submit(request))
    assert jobs.difference(made, stock(pipe)) <= 1


def test_compiled_blocks_unpack_and_follow_a_change_of_loras(engines, in_workers, files, tmp_path):
    in_workers(
        "import functools, torch\n"
        "torch.compile = functools.partial(torch.compile, backend='eager')\n"
    )
    # Blocks differ in their forms, so each is compiled anew. Two of one class show that they are.
    paths, pipe = files("gguf", num_layers=1, num_single_layers=2)
    engine = engines(host=assumed([2**28], "cpu"), compile=True)

    def drawn(*loras):
        request = jobs.flux(base="flux", controls=(), size=(32, 32), loras=loras, **paths)
        return jobs.pictures(engine.submit(request))[0]

    assert jobs.difference(plain := drawn(), stock(pipe)) <= 1
    (lora,) = with_lora(pipe, tmp_path)
    assert jobs.difference(made := drawn(lora), stock(pipe)) <= 1 < jobs.difference(made, plain)
    assert jobs.difference(drawn(replace(lora, weight=0)), plain) <= 1


def test_tensor_is_refused_by_name_where_it_would_cut_a_block():
    stack, work = describe(Selection("flux-dev-q4")), Workload(1024, 1024, controls=0)
    planner = functools.partial(traced.planner, stack, work, hardware=Hardware(strategy="tensor"))
    assert planner(named_host("8x3090")).plan().cards_per_picture == 6
    part = stack.networks["transformer"]
    odd = replace(part, quantised=replace(part.quantised, column_blocks=7))
    stack = replace(stack, networks={**stack.networks, "transformer": odd})
    with pytest.raises(DoesNotFit, match=r"cannot divide the Transformer \(GGUF Q4_K\) between 2"):
        traced.planner(stack, work, named_host("2x3090"), Hardware(strategy="tensor")).plan()


def random_packed(form, rows, columns):
    generator = np.random.default_rng(0)
    if form == "NF4":
        data = torch.tensor(generator.integers(0, 256, (rows, columns // 2), dtype=np.uint8))
        tensors = {"scales": torch.ones(rows, columns // 64), "table": torch.ones(512)}
        return formats.Nf4(torch.Size((rows, columns)), tensors | {"data": data})
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[form]]
    # Below 64, any two bytes are a finite float16.
    data = generator.integers(0, 64, (rows, columns // block * block_bytes), dtype=np.uint8)
    return formats.Gguf(torch.Size((rows, columns)), {"data": torch.tensor(data)}, form)


@pytest.mark.parametrize("form", GGUF)
def test_every_gguf_type_unpacks_as_the_gguf_package_does(monkeypatch, form):
    monkeypatch.setattr(formats, "UNPACKED_AT_ONCE", 1500)
    weight = random_packed(form, 7, 512)
    expected = gguf.dequantize(weight.tensors["data"].numpy(), gguf.GGMLQuantizationType[form])
    part = weight.narrow(0, 2, 5).narrow(1, 256, 256).dequantise(torch.float32)
    torch.testing.assert_close(part, torch.tensor(expected)[2:, 256:])


@pytest.mark.parametrize("form", [form for form in GGUF if not form.startswith("IQ")])
def test_unpacking_uploads_nothing(form):
    """An upload would make the host wait for the card in every layer."""
    weight, called = random_packed(form, 4, 256), set()

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func)
            return func(*args, **(kwargs or {}))

    with Watcher():
        weight.dequantise(torch.bfloat16)
    assert torch.split in called and torch.tensor not in called


@pytest.mark.parametrize("form", [*GGUF, "NF4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_unpacking_takes_no_more_than_is_planned(machine, form, dtype):
    weight = random_packed(form, 64, 512).moved(lambda tensor: tensor.to("vgpu:0"))
    machine.reset_counters()
    before = machine.cards[0].allocated_bytes
    weight.dequantise(dtype)
    (format,) = (format for format in FORMATS if format.name == form)
    planned = quantised.Quantised(format, quantised.Rates(1, 1), 64 * 512, 1, Blocks())
    taken = machine.cards[0].peak_bytes - before
    assert taken <= planned.unpacking_bytes(dtype.itemsize) <= 2.5 * taken


@pytest.mark.parametrize(("name", "most_gib"), [("flux-dev-q8", 12.1), ("flux-dev-q4", 6.5)])
def test_the_catalogs_gguf_files_are_planned_by_their_bytes(hub, name, most_gib):
    stack, work = describe(Selection(name)), Workload(1024, 1024, controls=0)
    planner = traced.planner(stack, work, named_host("a100"), Hardware())
    weights_bytes = planner.plan().gpus[0].component_bytes["transformer"]
    files = CATALOG[name].files
    assert weights_bytes == pytest.approx(files["transformer"].size_bytes, rel=0.02)
    assert weights_bytes < most_gib * 2**30
    assert download_bytes(stack, planner.parameters) == sum(f.size_bytes for f in files.values())
    assert not hub.requests


def test_only_the_weights_that_multiply_in_int8_make_a_plan_faster():
    def step_seconds(int8_share, card="3090"):
        stack, work = describe(Selection("flux-dev-q8")), Workload(1024, 1024, controls=0)
        part = stack.networks["transformer"]
        usual = part.quantised.usual._replace(int8_share=int8_share)
        part = replace(part, quantised=replace(part.quantised, usual=usual))
        stack = replace(stack, networks={**stack.networks, "transformer": part})
        return traced.planner(stack, work, named_host(card), Hardware()).plan().step_seconds

    assert step_seconds(0.5) == pytest.approx((step_seconds(0) + step_seconds(1)) / 2, rel=0.01)
    assert 1 / 3 < step_seconds(1) / step_seconds(0) < 0.6
    assert step_seconds(1, "v100") == pytest.approx(step_seconds(0, "v100"), rel=0.01)


def test_a_formats_own_product_also_runs_under_a_plain_lora():
    class Doubling(formats.Native):
        def linear(self, inputs, bias):
            return 2 * super().linear(inputs, bias)

    weight, up, down, inputs = (torch.randn(shape) for shape in ((3, 4), (3, 2), (2, 4), (5, 4)))
    packed = Doubling.of(weight)
    layer = PackedLinear(torch.nn.Linear(4, 3, bias=False), packed, torch.float32)
    layer.data = torch.nn.Parameter(packed.tensors["data"], requires_grad=False)
    layers.attach(layer, layers.Delta([[up, down]], 1.0))
    torch.testing.assert_close(layer(inputs), inputs @ (2 * weight + up @ down).T)
