"""Int8 gives the picture of its definition: from a file or from ``--int8``, and wherever it is."""

import functools
import statistics
from dataclasses import replace

import diffusers
import pytest
import torch

from shardstudio.checkpoints import Selection, resolve
from shardstudio.planning import Workload, assumed
from shardstudio.planning.cost.graph import Mode
from shardstudio.requests.tasks import Lora
from shardstudio.runtime import kernels, virtual
from shardstudio.runtime.loras import layers
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.runtime.weights import int8 as weights
from shardstudio.runtime.weights import offload
from shardstudio.runtime.weights.packed import PackedLinear
from shardstudio.settings import Hardware
from tests import int8, jobs, tiny
from tests.checkpoints import originals
from tests.checkpoints.loras import trainers
from tests.checkpoints.originals import original_flux, save
from tests.planning import traced

BLOCKS = r"blocks?\.\d"
SOURCES = {"rotated file": 16, "plain file": 0, "--int8": None}  # with the size of their groups


def flux():
    parts = tiny.flux_parts(num_layers=2, num_single_layers=2)
    tiny.attentive(parts["transformer"])
    return tiny.quiet(diffusers.FluxPipeline(**parts))


def in_int8(pipe, group):
    int8.computing_in_int8(pipe.transformer, BLOCKS, group)
    int8.computing_in_int8(pipe.text_encoder_2, BLOCKS, group)
    return pipe


def latents_of(pipe):
    """Before the VAE, which would hide much of the rounding."""
    options = {"width": 32, "height": 32, "max_sequence_length": 16, "guidance_scale": 3.5}
    generator = torch.Generator().manual_seed(0)
    return pipe(
        "a cat", num_inference_steps=2, generator=generator, output_type="latent", **options
    )[0]


class Loaded:
    def __init__(self, models, folder, source, streams=False, capability=(8, 6)):
        pipe, group, paths = flux(), SOURCES[source], {}
        text = {
            k: v for k, v in pipe.text_encoder_2.state_dict().items() if "embed_tokens" not in k
        }
        states = {"model": original_flux(pipe.transformer.state_dict()), "text_encoder_2": text}
        for field, state in states.items():
            stored = state if group is None else int8.file_of(state, group)
            paths[field] = str(save(stored, folder / f"{field}.safetensors"))
        self.stack = resolve(Selection(base=str(models / "flux"), **paths))
        host = assumed([2**28], "vgpu")
        host = replace(host, cards=(replace(host.cards[0], capability=capability),))
        hardware = Hardware(strategy="stages", int8=group is None)
        planner = traced.planner(
            self.stack, Workload(32, 32, controls=0, guided=False), host, hardware
        )
        self.plan = plan = planner.plan()
        if streams:
            names = [p.name for p in plan.pieces if p.is_block or "encoder.block" in p.name]
            rank = replace(plan.groups[0][0], streamed=frozenset(names[::2]))
            self.plan = planner.refit(
                replace(plan, groups=((rank,),), mode=Mode(modulation_once=True))
            )
        self.pipeline = PlannedPipeline(self.stack, self.plan, host, hardware)
        self.pipeline.load()
        self.pipeline.pipe.vae.decoder.register_forward_pre_hook(self._note)

    def _note(self, decoder, args):
        self._seen = args[0].cpu()

    def latents(self, *loras):
        request = jobs.flux(size=(32, 32), controls=(), loras=loras)
        jobs.call(self.pipeline, jobs.draw(request, self.stack))
        config, packed = self.pipeline.pipe.vae.config, self.pipeline.pipe._pack_latents
        return packed((self._seen - config.shift_factor) * config.scaling_factor, *self._seen.shape)


def distance(one, other):
    return ((one - other).norm() / other.norm()).item()


def layers_errors(loaded, group):
    """Filled as it draws: each int8 layer's distance from the definition, on its own inputs."""
    errors, reference = {}, in_int8(flux(), group)

    def compare(stock, layer, args, output):
        errors[stock] = distance(output.cpu(), stock(args[0].cpu()))

    for name, model in loaded.pipeline.networks.models.items():
        for path, layer in model.named_modules():
            if isinstance(layer, PackedLinear):
                stock = getattr(reference, name).get_submodule(path)
                layer.register_forward_hook(functools.partial(compare, stock))
    return errors


@pytest.mark.parametrize("source", SOURCES)
def test_it_computes_as_the_definition_does_resident_or_streamed(models, tmp_path, source):
    expected, exact = latents_of(in_int8(flux(), SOURCES[source])), latents_of(flux())
    made = []
    for streams in (False, True):
        loaded = Loaded(models, tmp_path, source, streams)
        (gpu,), card = loaded.plan.gpus, virtual.machine.cards[0]
        assert card.allocated_bytes == pytest.approx(gpu.weights_bytes, rel=0.02)
        errors = layers_errors(loaded, SOURCES[source])
        made.append(loaded.latents())
        # A value on the edge may round either way, and later layers then differ as well.
        assert len(errors) == 2 * 14 + 2 * 6 + 3 * 7 and statistics.median(errors.values()) < 1e-6
        assert max(errors.values()) < 3e-3
        assert card.peak_bytes <= gpu.peak_bytes
    assert torch.equal(*made)
    assert distance(made[0], expected) < distance(expected, exact)


def test_what_streams_only_for_a_prompt_stays_in_its_file(models, tmp_path):
    loaded = Loaded(models, tmp_path, "--int8", streams=True)
    on_host = {
        f"{name}.{path}": set(offload.kept_on_host(layer))
        for name, model in loaded.pipeline.networks.models.items()
        for path, layer in model.named_modules()
        if isinstance(layer, PackedLinear) and offload.kept_on_host(layer)
    }
    in_files = {path for path, names in on_host.items() if names == {weights.UNROUNDED}}
    assert in_files == {path for path in on_host if "text_encoder" in path or ".linear" in path}
    assert in_files < on_host.keys()


def test_a_card_without_int8_cores_unpacks_the_weights_and_says_so(models, tmp_path):
    loaded, pipe = Loaded(models, tmp_path, "rotated file", capability=(7, 0)), flux()
    assert any("has no int8 tensor cores" in note for note in loaded.plan.notes)
    for model in (pipe.transformer, pipe.text_encoder_2):
        for path, weight in model.named_parameters():
            if weight.dim() == 2 and "block" in path and "rel" not in path:
                weight.copy_(int8.decoded(*int8.encoded(weight, 16), 16))
    assert distance(loaded.latents(), latents_of(pipe)) < 1e-5
    assert virtual.machine.cards[0].peak_bytes <= loaded.plan.gpus[0].peak_bytes


def trained(pipe, folder, methods, strength, seed):
    """It is merged into the pipeline too."""
    state = original_flux(pipe.transformer.state_dict())
    tensors, merged = trainers.trained(state, "blocks", "lora_unet_", methods, strength, seed=seed)
    originals.load_original(pipe.transformer, original_flux, merged)
    return Lora(str(save(tensors, folder / f"lora-{seed}.safetensors")), strength)


@pytest.mark.parametrize("source", ["rotated file", "--int8"])
@pytest.mark.parametrize("streams", [False, True], ids=["resident", "streamed"])
def test_loras_keep_the_int8_product_and_leave_no_trace(
    models, tmp_path, monkeypatch, source, streams
):
    monkeypatch.setattr(weights, "ROUNDED_AT_ONCE", 1500)  # so that a layer has several parts
    loaded, pipe = Loaded(models, tmp_path, source, streams), flux()
    plain = loaded.latents()
    loras = [
        trained(pipe, tmp_path, trainers.MIXED, 0.7, seed=1),
        trained(pipe, tmp_path, ["lora"], 0.4, seed=2),
    ]
    made, expected = loaded.latents(*loras), latents_of(pipe)
    assert distance(made, expected) < distance(plain, expected) / 10

    def refuse(*_):
        raise AssertionError("a weight is unpacked or merged in a call")

    with monkeypatch.context() as patch:
        patch.setattr(weights.Int8, "dequantise", refuse)
        patch.setattr(layers.Delta, "add_to", refuse)
        assert torch.equal(loaded.latents(*loras), made)
    weaker = loaded.latents(replace(loras[0], weight=0.2), loras[1])
    assert distance(weaker, made) > 3 * distance(made, expected)
    assert torch.equal(loaded.latents(*loras), made)
    assert torch.equal(loaded.latents(*(replace(lora, weight=0) for lora in loras)), plain)
    loaded.latents(loras[0])
    assert torch.equal(loaded.latents(), plain)


def test_a_small_change_to_an_int8_weight_is_not_rounded_away():
    generator = torch.Generator().manual_seed(0)
    weight, change = torch.randn(2, 256, 1024, generator=generator)
    before, change = weights.rounded(weight).dequantise(torch.float32), change / 500

    def kept_share(dither):
        after = weights.Int8.empty(weight.shape, weight.device)
        after.fill(lambda rows: (before + change)[rows.start : rows.stop], dither=dither)
        return ((after.dequantise(torch.float32) - before) * change).sum() / change.square().sum()

    assert kept_share(dither=False) < 0.1
    assert kept_share(dither=True) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("flux", "stages"), ("flux", "replicas"), ("flux", "sequence"), ("inpaint", "guidance")],
)
def test_every_strategy_gives_one_cards_picture(engines, kind, strategy):
    pipe = getattr(tiny, kind)()
    for name in {"transformer", "controlnet", "text_encoder_2"} if kind == "flux" else ["unet"]:
        int8.computing_in_int8(getattr(pipe, name), r"(?<!controlnet_)blocks?\.\d|mid_block")
    (made,) = jobs.pictures(engines(strategy=strategy, int8=True).submit(getattr(jobs, kind)()))
    expected = jobs.stock(pipe)
    assert jobs.difference(made, expected) <= 2
    assert abs(made - expected).mean() < abs(made - jobs.usual(kind)).mean()


def test_an_sdxl_file_in_int8_keeps_its_product(engines, tmp_path):
    pipe = tiny.inpaint()
    stored = originals.sdxl_file(pipe)
    for key in [key for key in stored if "transformer_blocks" in key and stored[key].dim() == 2]:
        stored |= int8.layer(key.removesuffix(".weight"), stored[key], 16)
    int8.computing_in_int8(pipe.unet, "transformer_blocks", 16)
    request = jobs.inpaint(model=str(save(stored, tmp_path / "xl.safetensors")), base="inpaint")
    (made,), expected = jobs.pictures(engines(1).submit(request)), jobs.stock(pipe)
    assert abs(made - expected).mean() < abs(made - jobs.usual("inpaint")).mean()
    assert jobs.difference(made, expected) <= 2


def test_klein_and_its_encoder_compute_in_int8(engines):
    pipe = tiny.klein()
    int8.computing_in_int8(pipe.transformer, BLOCKS)
    int8.computing_in_int8(pipe.text_encoder, r"layers\.\d")
    request = jobs.flux(model="klein", controls=(), size=(32, 32), guidance=1)
    (made,), (exact,) = (jobs.pictures(engines(1, int8=on).submit(request)) for on in (True, False))
    generator = torch.Generator().manual_seed(0)
    options = {"width": 32, "height": 32, "num_inference_steps": 2, "generator": generator}
    drawn = pipe(prompt="a cat", max_sequence_length=16, guidance_scale=1, **options).images[0]
    assert abs(made - jobs.pixels(drawn)).mean() < abs(made - exact).mean()


def test_compiled_blocks_keep_the_int8_product(engines, in_workers):
    in_workers(
        "import functools, torch\n"
        "torch.compile = functools.partial(torch.compile, backend='eager', fullgraph=True)\n"
    )
    request, host = jobs.flux(controls=(), size=(32, 32)), assumed([2**28], "cpu")
    compiled, plain = (
        jobs.pictures(engines(host=host, int8=True, compile=on).submit(request))[0]
        for on in (True, False)
    )
    assert jobs.difference(compiled, plain) == 0


def test_the_rotation_is_the_regular_hadamard_matrix():
    torch.testing.assert_close(kernels.rotated(torch.eye(256), 256), int8.hadamard(256).float())
