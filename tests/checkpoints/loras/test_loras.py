"""A LoRA in any trainer's layout gives the model with its update merged."""

import json
import re
from dataclasses import replace

import peft
import pytest
import torch

from shardstudio.checkpoints import Selection, describe, resolve
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.checkpoints.loras.matching import Layers, lora_families
from shardstudio.checkpoints.loras.sizes import lora_sizes
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.pipelines.pipeline import no_map
from shardstudio.planning import Workload, assumed
from shardstudio.protocol import Load
from shardstudio.requests.tasks import Lora
from shardstudio.runtime import virtual
from shardstudio.settings import Hardware, Settings
from shardstudio.worker.runner import Runner
from tests import jobs, tiny
from tests.checkpoints import hollow
from tests.checkpoints.loras.trainers import MIXED, trained
from tests.checkpoints.originals import (
    load_original,
    original_flux,
    original_klein,
    original_unet,
    save,
)
from tests.engine.test_pictures import with_loras
from tests.pipelines.cases import CASES
from tests.planning import traced
from tests.planning.counting import SILENT

STRENGTH = 0.8


def same(state):
    return state


def merged_into(model, naming, pattern, prefix, methods, **options):
    tensors, merged = trained(
        naming(model.state_dict()), pattern, prefix, methods, STRENGTH, **options
    )
    load_original(model, naming, merged)
    return tensors


def clip_names(state):
    return {f"text_model.{key.removeprefix('text_model.')}": value for key, value in state.items()}


def xlabs(pipe):
    pattern = r"attn\.(qkv|proj)|linear2"
    tensors = merged_into(pipe.transformer, original_flux, pattern, "", ["peft"], flat=False)
    names = {"img_attn.(qkv|proj)": r"\1_lora1", "txt_attn.(qkv|proj)": r"\1_lora2"}
    for old, new in (names | {"linear2": "proj_lora"}).items():
        tensors = {re.sub(old, f"processor.{new}", key): value for key, value in tensors.items()}
    return {k.replace("lora_A", "down").replace("lora_B", "up"): v for k, v in tensors.items()}


def onetrainer_numbered(pipe):
    tensors = merged_into(pipe.transformer, same, r"to_[qkv]\.|_proj\.|proj_mlp", "", ["lora"])
    names = {
        r"^single_transformer_blocks_(\d+)_(attn_to|proj)_": r"single_blocks.\1.linear1.",
        r"^transformer_blocks_(\d+)_attn_to_": r"double_blocks.\1.img_attn.qkv.",
        r"^transformer_blocks_(\d+)_attn_add_(.)_proj": r"double_blocks.\1.txt_attn.qkv.\2",
        **{rf"\.{name}\.": f".{number}." for number, name in enumerate(("q", "k", "v", "mlp"))},
    }
    for old, new in names.items():
        tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
    return {f"transformer.{key}": value for key, value in tensors.items()}


def named_adapter(pipe):
    prefix = "transformer.base_model.model."
    tensors = merged_into(pipe.transformer, same, "attn", prefix, ["peft"], flat=False)
    return {key.replace(".weight", ".default_0.weight"): value for key, value in tensors.items()}


def flux(naming, pattern, prefix, methods, **options):
    return lambda pipe: merged_into(pipe.transformer, naming, pattern, prefix, methods, **options)


def unet(naming, pattern, methods, prefix="lora_unet_"):
    return lambda pipe: merged_into(pipe.unet, naming, pattern, prefix, methods)


def encoders(second_naming, pattern, second_prefix):
    def make(pipe):
        first = merged_into(pipe.text_encoder, clip_names, "proj|fc", "lora_te1_", MIXED)
        return first | merged_into(
            pipe.text_encoder_2, second_naming, pattern, second_prefix, MIXED
        )

    return make


FLUX_LAYOUTS = {
    "kohya": flux(original_flux, ".", "lora_unet_", ["lora"]),
    "diffusers": flux(same, ".", "transformer.", ["peft"], flat=False),
    "peft": flux(same, "blocks", "base_model.model.", ["peft"], flat=False),
    "ai-toolkit": flux(original_flux, "blocks", "diffusion_model.", ["peft"], flat=False),
    "xlabs": xlabs,
    "onetrainer": flux(same, "blocks", "lora_transformer_", ["lora"]),
    "onetrainer numbered": onetrainer_numbered,
    "a named adapter": named_adapter,
    "two underscores": flux(same, "attn", "lycoris__", ["lokr"]),
    "onetrainer dora": flux(same, "attn", "lora_transformer_", ["dora-in"]),
    "dora on joined layers": flux(original_flux, ".", "lora_unet_", ["dora-in", "dora-out"]),
    "dots with alpha": flux(same, "attn", "transformer.", ["lora"], flat=False),
    "lokr": flux(original_flux, ".", "lora_unet_", ["lokr", "lokr-low"]),
    "simpletuner": flux(same, "blocks", "lycoris_", ["lokr", "loha"]),
    "text encoders": encoders(same, r"Attention\.[qkvo]\.|Dense", "lora_te3_"),
}
SDXL_LAYOUTS = {
    "kohya": unet(original_unet, "transformer_blocks|proj_", ["lora"]),
    "diffusers names": unet(same, ".", ["lora"]),
    "locon": unet(original_unet, ".", ["lora", "tucker"]),
    "dora": unet(original_unet, ".", ["dora-in", "dora-out"]),
    "loha": unet(original_unet, ".", ["loha"]),
    "lokr": unet(original_unet, ".", ["lokr", "lokr-low"]),
    "text encoders": encoders(clip_names, r"_proj\.|fc", "lora_te2_"),
}


class Loaded:
    """One runner in this process, whose LoRAs change."""

    def __init__(self, models, request, **hardware):
        self.request = replace(request, size=(32, 32))
        self._resolver = Resolver(Settings(models_dir=models), virtual=True)
        resolved = self._resolver.resolve(self.request, True, no_map)
        self.stack, self._host = resolve(resolved.selection), assumed([2**28] * 2, "vgpu")
        self._hardware = Hardware(strategy="stages", **hardware)
        self.plan = traced.planner(self.stack, resolved.work, self._host, self._hardware).plan()
        self.runner = Runner(Load(self.stack, self._host, self._hardware, self.plan))
        self.runner.start(SILENT)

    def draw(self, *loras):
        """Also holds the forecast against what the cards took."""
        request = replace(self.request, loras=loras)
        resolved = self._resolver.resolve(request, True, no_map)
        assert not [notice for notice in resolved.notices if "LoRA" in notice]
        self.runner.pipelines[0].loras.apply(())
        virtual.machine.reset_counters()
        drawn = self.runner.run(jobs.draw(resolved.request, self.stack), SILENT).image
        made = jobs.pixels(resolved.pipeline.finisher(resolved.request, self.stack)(drawn))
        planner = traced.planner(self.stack, resolved.work, self._host, self._hardware)
        for gpu in planner.refit(self.plan).gpus:
            assert virtual.machine.cards[gpu.index].peak_bytes <= gpu.peak_bytes, loras
        return made


@pytest.mark.parametrize(
    ("job", "make_pipe", "layouts"),
    [(jobs.flux, tiny.flux, FLUX_LAYOUTS), (jobs.inpaint, tiny.inpaint, SDXL_LAYOUTS)],
    ids=["flux", "sdxl"],
)
def test_each_layout_equals_the_merged_model(models, tmp_path, job, make_pipe, layouts):
    loaded = Loaded(models, job())
    plain = loaded.draw()
    for name, train in layouts.items():
        pipe = make_pipe()
        file = save(train(pipe), tmp_path / f"{name}.safetensors")
        made = loaded.draw(Lora(str(file), STRENGTH))
        assert jobs.difference(made, jobs.stock(pipe)) <= 1 < jobs.difference(made, plain), name
    assert jobs.difference(loaded.draw(), plain) == 0


@pytest.mark.parametrize("strategy", ["tensor", "sequence"])
def test_every_method_under_the_strategies_of_flux(engines, tmp_path, strategy):
    pipe = tiny.flux()
    tensors = merged_into(pipe.transformer, original_flux, ".", "lora_unet_", MIXED)
    file = save(tensors | FLUX_LAYOUTS["text encoders"](pipe), tmp_path / "all.safetensors")
    request = jobs.flux(loras=(Lora(str(file), STRENGTH),))
    (made,) = jobs.pictures(engines(strategy=strategy).submit(request))
    assert jobs.difference(made, jobs.stock(pipe)) <= 1


def test_a_plain_sdxl_lora_changes_the_first_channels_of_an_inpainting_model(engines, tmp_path):
    pipe, engine = tiny.inpaint(), engines(strategy="guidance")
    for method in ("lora", "lokr", "dora-in"):
        first = tiny.inpaint().unet.conv_in.weight[:, :4].contiguous()
        state = {"input_blocks.0.0.weight": first}
        tensors, merged = trained(state, ".", "lora_unet_", [method], STRENGTH)
        pipe.unet.conv_in.weight[:, :4] = merged["input_blocks.0.0.weight"]
        file = save(tensors, tmp_path / f"{method}.safetensors")
        (made,) = jobs.pictures(engine.submit(jobs.inpaint(loras=(Lora(str(file), STRENGTH),))))
        assert jobs.difference(made, jobs.stock(pipe)) <= 1, method


def test_klein_takes_its_original_names(models, tmp_path):
    case = CASES["klein-edit"]
    pipe, loaded = case.make_pipe(), Loaded(models, case.request)
    tensors = merged_into(
        pipe.transformer, original_klein, ".", "diffusion_model.", MIXED, flat=False
    )
    made = loaded.draw(Lora(str(save(tensors, tmp_path / "k.safetensors")), STRENGTH))
    assert jobs.difference(made, case.stock(pipe)) <= 1 < jobs.difference(made, loaded.draw())


def test_merging_works_on_fp8_storage(models, tmp_path):
    pipe, loaded = tiny.flux(), Loaded(models, jobs.flux(), fp8=True)
    for model in (pipe.transformer, pipe.controlnet):
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "transformer_blocks" in name:
                weight.copy_(weight.to(torch.float8_e4m3fn))
    tensors = merged_into(pipe.transformer, original_flux, ".", "lora_unet_", ["lokr", "loha"])
    made = loaded.draw(Lora(str(save(tensors, tmp_path / "f.safetensors")), STRENGTH))
    assert jobs.difference(made, jobs.stock(pipe)) <= 1


@pytest.mark.parametrize("beside", [False, True], ids=["in the file", "in adapter_config.json"])
def test_pefts_own_alpha_counts(engines, tmp_path, beside):
    pipe, prefix = tiny.flux(), "base_model.model." if beside else "transformer."
    tensors = merged_into(pipe.transformer, same, "attn", prefix, ["peft"], flat=False)
    config, metadata = {"r": 2, "lora_alpha": 8, "alpha_pattern": {"to_q": 1}}, None
    for key in (key for key in tensors if "lora_B" in key):
        tensors[key] /= 0.5 if ".to_q." in key else 4
    if beside:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    else:
        metadata = {"lora_adapter_metadata": json.dumps({prefix + k: v for k, v in config.items()})}
    file = save(tensors, tmp_path / "adapter_model.safetensors", metadata)
    (made,) = jobs.pictures(engines().submit(jobs.flux(loras=(Lora(str(file), STRENGTH),))))
    assert jobs.difference(made, jobs.stock(pipe)) <= 1


def test_pefts_dora_scales_the_outputs_of_a_convolution(engines, tmp_path):
    pipe, generator = tiny.inpaint(), torch.Generator().manual_seed(0)
    targets = ["conv1", "conv2", "to_q"]
    pipe.unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, use_dora=True, target_modules=targets))
    for name, tensor in pipe.unet.named_parameters():
        if "lora_" in name:
            tensor.data += 0.2 * torch.randn(tensor.shape, generator=generator)
    tensors = {f"unet.{k}": v for k, v in peft.get_peft_model_state_dict(pipe.unet).items()}
    request = jobs.inpaint(loras=(Lora(str(save(tensors, tmp_path / "d.safetensors"))),))
    (made,) = jobs.pictures(engines().submit(request))
    assert jobs.difference(made, jobs.stock(pipe)) <= 1


def test_biases_and_norms_change_too(engines, tmp_path):
    pipe, tensors = tiny.flux(), {}
    generator = torch.Generator().manual_seed(0)
    for key, vector in pipe.transformer.state_dict().items():
        if vector.dim() == 1:
            layer, _, kind = key.rpartition(".")
            change = 0.3 * torch.randn(vector.shape, generator=generator)
            tensors[f"transformer.{layer}.{'diff_b' if kind == 'bias' else 'diff'}"] = change
            vector.add_(change, alpha=STRENGTH)
    request = jobs.flux(loras=(Lora(str(save(tensors, tmp_path / "v.safetensors")), STRENGTH),))
    (made,) = jobs.pictures(engines(strategy="tensor").submit(request))
    assert jobs.difference(made, jobs.stock(pipe)) <= 1


def full_size(architecture, prefix, pattern=".", naming=1, **changes):
    shapes = {}
    for key, shape in hollow.original(architecture, naming=naming, **changes).items():
        if len(shape) > 1 and re.search(pattern, key):
            name = prefix + key.removesuffix(".weight")
            shapes[f"{name}.lora_A.weight"] = 4, *shape[1:]
            shapes[f"{name}.lora_B.weight"] = shape[0], 4
    return shapes


def matched(model, shapes):
    stack = describe(Selection(model))
    return Layers(stack, Layouts(virtual=True).of(stack, stack.networks)).match("x", shapes)


@pytest.mark.parametrize("naming", [0, 1])
@pytest.mark.parametrize(
    ("architecture", "family"),
    [("flux-dev", "flux"), ("klein-4b", "klein"), ("klein-9b", "klein"), ("sdxl-inpaint", "sdxl")],
)
def test_a_full_size_lora_is_known_and_whole(architecture, family, naming):
    shapes = full_size(architecture, "diffusion_model.", naming=naming)
    assert lora_families("x", shapes) == (family,)
    assert not matched(architecture, shapes).left_out


@pytest.mark.parametrize(
    ("model", "shapes", "words"),
    [
        ("flux-dev", lambda: full_size("sdxl-inpaint", "unet."), "it is for SDXL"),
        ("klein-4b", lambda: full_size("flux-dev", ""), "it is for Flux"),
        ("klein-4b", lambda: full_size("klein-9b", "", "blocks.0"), r"is \(\d+, 4096\), not"),
        (
            "flux-dev",
            lambda: full_size("flux-dev", "transformer.", r"^trans.*to_q", 0, num_layers=60),
            "it is for Qwen-Image",
        ),
        (
            "sdxl-inpaint",
            lambda: full_size("sdxl-inpaint", "unet.", cross_attention_dim=768),
            "made for Stable Diffusion 1.5 or 2",
        ),
        (
            "flux-dev",
            lambda: full_size("flux-dev", "", in_channels=128, out_channels=64),
            "Flux Control LoRAs",
        ),
        ("sdxl-inpaint", lambda: {"lora_unet_out_2.oft_blocks": (2, 2, 2)}, "trained with OFT"),
    ],
)
def test_a_lora_of_another_model_is_refused_by_name(model, shapes, words):
    with pytest.raises(BadInput, match=words):
        matched(model, shapes())


def test_an_xlabs_lora_of_double_blocks_alone_is_a_lora(tmp_path):
    layer = "double_blocks.0.processor.qkv_lora1"
    shapes = {f"{layer}.down.weight": (4, 3072), f"{layer}.up.weight": (9216, 4)}
    hollow.write(file := tmp_path / "xlabs.safetensors", shapes)
    assert identify_file(file).kinds == ("lora",)
    assert not matched("flux-dev", shapes).left_out


@pytest.mark.parametrize(
    ("name", "pattern", "words"),
    [
        ("x", "^transformer_blocks.[0-4].attn.to_q", "FLUX.1 and FLUX.2 klein 4B both have"),
        ("adapter_model", "to_q", "has no adapter_config.json beside it"),
    ],
)
def test_what_a_lora_leaves_in_doubt_is_said(cli, tmp_path, name, pattern, words):
    shapes = full_size("flux-dev", "transformer.", pattern, naming=0)
    file = hollow.write(tmp_path / f"{name}.safetensors", shapes)
    _, out, errors = cli("plan", "flux", "--assume-gpus", "a100", "--lora", file)
    assert words in " ".join((out + errors).split())
    assert not matched("flux-dev", full_size("flux-dev", "", "attn")).doubt


def test_a_dev_lora_on_schnell_leaves_out_only_the_guidance():
    left_out = matched("flux-schnell", full_size("flux-dev", "")).left_out
    assert {key.partition(".")[0] for key in left_out} == {"guidance_in"}


@pytest.mark.parametrize(
    ("model", "layer", "module", "parameters"),
    [
        (
            "flux-dev",
            "double_blocks.12.img_attn.qkv",
            "transformer.transformer_blocks.12",
            6 * 3072,
        ),
        (
            "flux-dev",
            "single_blocks.7.linear1",
            "transformer.single_transformer_blocks.7",
            11 * 3072,
        ),
        ("flux-dev", "img_in", "transformer.x_embedder", 3072 + 64),
        ("sdxl-inpaint", "input_blocks.8.1.proj_in", "unet.down_blocks.2.attentions.1", 2 * 1280),
        ("sdxl-inpaint", "middle_block.1.proj_out", "unet.mid_block.attentions.0", 2 * 1280),
    ],
)
def test_a_loras_tensors_are_counted_in_their_own_modules(model, layer, module, parameters):
    sizes = lora_sizes([matched(model, full_size(model, "", f"^{layer}.weight"))])
    assert {name: size.total for name, size in sizes.items()} == {module: 4 * parameters}
    work, host = Workload(1024, 1024, loras=sizes), assumed([80 * 2**30])
    plan = traced.planner(describe(Selection(model)), work, host, Hardware()).plan()
    assert any(module in (f"{p.component}.{path}" for path in p.paths) for p in plan.pieces)


def test_an_owner_may_name_a_lora_on_the_hub(engines, hub, models, cli):
    for repo, name in (("someone/style", "flux"), ("someone/wrong", "inpaint")):
        hub.repos[repo] = {"x.safetensors": (models / f"{name}-lora-1.safetensors").read_bytes()}
    flags = "--assume-gpus", "3090", "--model", models / "flux", "--controlnet", "none", "--json"
    _, out, _ = cli("plan", "flux", *flags, "--lora", "someone/style:0.5")
    assert json.loads(out)["download_bytes"] == len(hub.repos["someone/style"]["x.safetensors"])
    engine, request = engines(), jobs.flux(loras=(Lora("someone/style"),))
    with pytest.raises(BadInput, match="it is for SDXL"):
        engine.submit(jobs.flux(loras=(Lora("someone/wrong"),)))
    with pytest.raises(BadInput, match="not offered"):
        engine.submit(request, "a visitor")
    assert not hub.downloads
    (made,) = jobs.pictures(engine.submit(request))
    assert jobs.difference(made, jobs.stock(with_loras("flux", (1.0,))[0])) <= 1
