"""LoRAs for the families that read Qwen's language models, in each trainer's layout."""

import functools
import math
import re
from dataclasses import replace

import pytest
import torch

from shardstudio.checkpoints import Selection, describe, resolve
from shardstudio.checkpoints.loras.matching import Layers, lora_families
from shardstudio.checkpoints.loras.sizes import lora_sizes
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput, ModelError
from shardstudio.pipelines.pipeline import no_map
from shardstudio.planning import Workload, assumed
from shardstudio.planning.cost.step import lora_on
from shardstudio.requests.tasks import Lora
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.settings import Hardware, Settings
from tests import jobs, tiny_qwen
from tests.checkpoints import qwen_originals
from tests.checkpoints.files.test_qwen_files import QWEN21_TEXT, written
from tests.checkpoints.files.test_qwen_identity import shapes_of
from tests.checkpoints.loras.test_loras import STRENGTH, full_size, matched, merged_into
from tests.checkpoints.loras.trainers import MIXED
from tests.checkpoints.originals import load_original, save
from tests.checkpoints.qwen_originals import krea, qwen21, z_image
from tests.pipelines.qwen_cases import CASES
from tests.planning import traced


def trainer(naming, pattern, prefix, methods, flat=False, rename=("$^", "")):
    def train(pipe):
        tensors = merged_into(pipe.transformer, naming, pattern, prefix, methods, flat=flat)
        return {re.sub(*rename, key): tensor for key, tensor in tensors.items()}

    return train


def text_encoder(language, prefix):
    def train(pipe):
        naming = functools.partial(qwen_originals.encoder, language=language, vision=None)
        return merged_into(pipe.text_encoder, naming, r"layers\..*_proj", prefix, MIXED)

    return train


def extracted(pipe):
    """The differences of Krea 2's norms and tables, under the tensors' whole names."""
    state, generator = krea(pipe.transformer.state_dict()), torch.Generator().manual_seed(0)
    diffs = {
        key: 0.3 * torch.randn(tensor.shape, generator=generator)
        for key, tensor in state.items()
        if key.endswith((".scale", ".lin"))
    }
    merged = {key: tensor + STRENGTH * diffs.get(key, 0) for key, tensor in state.items()}
    load_original(pipe.transformer, krea, merged)
    return {f"diffusion_model.{key}.diff": diff for key, diff in diffs.items()}


NAMED = r"(lora_[AB])\.weight", r"\1.default.weight"
LAYOUTS = {
    "krea": {
        "ai-toolkit": trainer(krea, "blocks", "diffusion_model.", ["peft"]),
        "peft, on every layer": trainer(krea, ".", "base_model.model.", ["peft"]),
        "musubi-tuner": trainer(krea, ".", "lora_unet_", ["lora"], flat=True),
        "diffusers": trainer(dict, ".", "transformer.", ["peft"]),
        "lycoris": trainer(dict, "blocks", "lycoris_", MIXED, flat=True),
        "the projector's difference": trainer(krea, "projector", "diffusion_model.", ["diff"]),
        "extracted": extracted,
        "text encoder": text_encoder("model.language_model.", "lora_te_"),
    },
    "qwen21": {
        "ai-toolkit": trainer(qwen21, "blocks", "diffusion_model.", ["peft"]),
        "musubi-tuner": trainer(dict, ".", "lora_unet_", ["lora"], flat=True),
        "every method on gate_up": trainer(qwen21, ".", "diffusion_model.", MIXED),
        "lokr on gate_up": trainer(qwen21, "gate_up", "lycoris_", ["lokr"], flat=True),
        "text encoder": text_encoder("model.", "lora_te_"),
    },
    "qwen": {
        "lightx2v": trainer(dict, "blocks", "", ["lora"]),
        "musubi-tuner": trainer(dict, ".", "lora_unet_", ["lora"], flat=True),
        "diffsynth": trainer(dict, "blocks", "", ["peft"], rename=NAMED),
        "diffsynth, unstripped": trainer(dict, "blocks", "pipe.dit.", ["peft"], rename=NAMED),
        "onetrainer": trainer(dict, "blocks", "transformer.", ["lora", "dora-in"]),
        "simpletuner": trainer(dict, "blocks", "lycoris_", ["lokr", "lokr-low"], flat=True),
    },
    "z-image": {
        "ai-toolkit": trainer(dict, "^layers", "diffusion_model.", ["peft"]),
        "ai-toolkit's lokr": trainer(dict, "^layers", "diffusion_model.", ["lokr"]),
        "fused": trainer(z_image, ".", "lora_unet_", ["lora"], flat=True),
        "every method on qkv": trainer(z_image, "qkv", "diffusion_model.", MIXED),
        "two underscores": trainer(dict, ".", "lora_unet__", ["lora"], flat=True),
        "text encoder": text_encoder("model.", "text_encoders.qwen3_4b.transformer."),
    },
}
TEXT_CASES = CASES | {"qwen21": QWEN21_TEXT}


def drawn(engine, request, file):
    job = engine.submit(replace(request, loras=(Lora(str(file), STRENGTH),)))
    return jobs.pictures(job)[0], [notice for notice in job.needs.notices if "LoRA" in notice]


@pytest.mark.parametrize(
    "family", ["krea", *(pytest.param(name, marks=pytest.mark.slow) for name in [*LAYOUTS][1:])]
)
def test_each_layout_equals_the_merged_model(engines, tmp_path, family):
    case, engine = TEXT_CASES[family], engines()
    plain = case.stock()
    for name, train in LAYOUTS[family].items():
        pipe = case.make_pipe()
        made, notices = drawn(engine, case.request, save(train(pipe), tmp_path / f"{name}.sft"))
        assert jobs.difference(made, case.stock(pipe)) <= 1 < jobs.difference(made, plain), name
        assert not notices
    assert jobs.difference(jobs.pictures(engine.submit(case.request))[0], plain) <= 1


@pytest.mark.slow
def test_every_method_and_a_tables_difference_on_a_streamed_gguf_file(models, tmp_path):
    case, host, hardware = CASES["krea"], assumed([2**28], "vgpu"), Hardware(strategy="stages")
    pipe = case.make_pipe()
    file = written(pipe.transformer, krea, "gguf", tmp_path)
    tensors = trainer(krea, ".", "diffusion_model.", MIXED)(pipe) | extracted(pipe)
    loras = (Lora(str(save(tensors, tmp_path / "lora.sft")), STRENGTH),)
    request = replace(case.request, model=file, base=str(models / "krea"), loras=loras)
    resolved = Resolver(Settings(), virtual=True).resolve(request, True, no_map)
    stack = resolve(resolved.selection)
    planner = traced.planner(stack, resolved.work, host, hardware)
    plan = planner.plan()
    blocks = frozenset(piece.name for piece in plan.pieces if piece.is_block)
    plan = planner.refit(replace(plan, groups=((replace(plan.groups[0][0], streamed=blocks),),)))
    pipeline = PlannedPipeline(stack, plan, host, hardware)
    pipeline.load()
    made = jobs.pixels(pipeline(resolved.inputs, "a cat", 0).image)
    assert jobs.difference(made, case.stock(pipe)) <= 1


def test_an_update_that_a_file_has_under_both_names_counts_once(models):
    state = tiny_qwen.z_image().transformer.state_dict()
    shapes = pairs(state, "layers.0.attention") | pairs(z_image(state), "layers.0.attention")
    stack = describe(Selection(str(models / "z-image")))
    match = Layers(stack, Layouts(virtual=True).of(stack, stack.networks)).match("x", shapes)
    paths = [target.path for _, targets in match.placed for target in targets]
    assert sorted(paths) == [f"layers.0.attention.to_{name}" for name in ("k", "out.0", "q", "v")]
    assert {key.split(".")[3] for key in match.left_out} == {"qkv", "out"}


def pairs(weights, pattern, prefix=""):
    """The shapes of a LoRA of rank 4. ``weights`` are tensors or shapes."""
    shapes = {}
    for key, weight in weights.items():
        shape = tuple(getattr(weight, "shape", weight))
        if key.endswith(".weight") and len(shape) == 2 and re.search(pattern, key):
            name = prefix + key.removesuffix(".weight")
            shapes |= {
                f"{name}.lora_A.weight": (4, shape[1]),
                f"{name}.lora_B.weight": (shape[0], 4),
            }
    return shapes


FULL_SIZE = {
    "krea": ("krea-2-turbo", "krea2_turbo_bf16"),
    "qwen21": ("qwen-image-2.1", "qwen_image_2.1_bf16"),
    "qwen": ("qwen-image", "qwen_image_bf16"),
    "z_image": ("z-image-turbo", "z_image_turbo_bf16"),
}


def layouts(model):
    stack = describe(Selection(model))
    return Layouts(virtual=True).of(stack, stack.networks)


@pytest.mark.parametrize("pattern", [".", r"\.(attn|attention)\.(to_[qkvo]|w[qkvo]|qkv|out)"])
@pytest.mark.parametrize("family", FULL_SIZE)
def test_a_full_size_lora_is_known_and_whole(family, pattern):
    model, file = FULL_SIZE[family]
    for weights in (layouts(model)["transformer"], shapes_of(file)):
        shapes = pairs(weights, pattern, "diffusion_model.")
        match = matched(model, shapes)
        assert (lora_families("x", shapes), match.left_out, match.doubt) == ((family,), [], None)
    with pytest.raises(BadInput, match="was made for another model"):
        matched("flux-dev", shapes)


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("krea", r"^transformer_blocks\.[0-3]\.attn\.to_[qk]"),
        ("krea", r"^transformer_blocks\.[0-3]\.ff"),
        ("krea", "projector"),
        ("qwen", r"^transformer_blocks\.[23]\d\.attn"),
        ("z_image", "noise_refiner"),
    ],
)
def test_a_lora_on_a_few_layers_is_known(family, pattern):
    weights = layouts(FULL_SIZE[family][0])["transformer"]
    assert lora_families("x", pairs(weights, pattern)) == (family,)


def test_flux_2_devs_attention_is_not_taken_for_kreas():
    weights = {f"transformer_blocks.{n}.attn.to_k.weight": (6144, 6144) for n in range(8)}
    assert "krea" not in lora_families("x", pairs(weights, "."))


def test_hidreams_lora_is_for_none_of_them():
    weights = {"double_stream_blocks.0.block.attn1.to_q.weight": (2560, 2560)}
    weights["single_stream_blocks.0.block.ff_i.shared_experts.w1.weight"] = 3584, 2560
    with pytest.raises(ModelError, match="was made for another model"):
        lora_families("x", pairs(weights, "."))


def test_a_flux_lora_that_fits_qwen_images_layers_is_doubted():
    shapes = full_size("flux-dev", "transformer.", r"^transformer_blocks.*attn", naming=0)
    assert "FLUX.1" in matched("qwen-image", shapes).doubt


@pytest.mark.parametrize("model", [*(model for model, _ in FULL_SIZE.values()), "klein-4b"])
def test_a_plan_counts_the_lora_of_every_layer(model):
    weights = layouts(model)
    shapes = pairs(weights["transformer"], ".", "transformer.")
    shapes |= pairs(weights["text_encoder"], r"^(?!.*embed)", "text_encoder.")
    sizes = lora_sizes([matched(model, shapes)])
    work, host = Workload(1024, 1024, controls=0), assumed([80 * 2**30])
    plan = traced.planner(describe(Selection(model)), work, host, Hardware()).plan()
    counted = sum(lora_on(piece, sizes).total for piece in plan.pieces)
    assert counted == sum(map(math.prod, shapes.values()))
