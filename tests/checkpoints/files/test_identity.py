"""Each file that people own is known for what it is, from its header alone."""

import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters

from shardstudio import pipelines
from shardstudio.checkpoints import Selection, describe
from shardstudio.checkpoints.files.headers import read_entries
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.errors import ModelError
from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Design, config_json
from shardstudio.runtime.weights import files
from tests.checkpoints import hollow
from tests.checkpoints.originals import DENOISER, write_gguf

ONE = (2, 2)


@pytest.mark.parametrize(
    ("architecture", "prefix", "convert"),
    [
        ("sdxl-inpaint", DENOISER, converters.convert_ldm_unet_checkpoint),
        ("sdxl-vae-fp16-fix", "first_stage_model.", converters.convert_ldm_vae_checkpoint),
    ],
)
def test_full_size_names_are_those_that_diffusers_converts(architecture, prefix, convert):
    model = hollow.built(architecture)
    converted = convert(hollow.on_meta(hollow.original(architecture, prefix)), model.config)
    assert {key: tuple(tensor.shape) for key, tensor in converted.items()} == files.layout_of(model)


@pytest.mark.parametrize(
    ("architecture", "kinds", "families"),
    [
        ("flux-dev", ("flux", "flux-kontext"), ()),
        ("flux-schnell", ("flux",), ()),
        ("flux-fill", ("flux-fill",), ()),
        ("klein-4b", ("flux2",), ()),
        ("controlnet-xlabs", ("controlnet",), ("flux",)),
        ("controlnet-union", ("controlnet",), ("flux",)),
        ("t5-xxl", ("text_encoder_2",), ("flux",)),
        ("clip-l", ("text_encoder",), ("flux", "sdxl")),
        ("clip-g", ("text_encoder_2",), ("sdxl",)),
        ("flux-vae", ("vae",), ("flux", "z_image")),
        ("sdxl-vae-fp16-fix", ("vae",), ("sdxl",)),
        ("flux2-vae", ("vae",), ("klein",)),
    ],
)
@pytest.mark.parametrize("naming", [0, 1], ids=["diffusers", "original"])
def test_a_lone_file_is_known_by_what_it_holds(tmp_path, architecture, kinds, families, naming):
    file = hollow.write(tmp_path / "x.SFT", hollow.original(architecture, naming=naming))
    assert identify_file(file) == (kinds, families)


def test_real_files_need_no_new_trace_and_have_every_weight(tmp_path):
    def file(architecture):
        return str(hollow.write(tmp_path / f"{architecture}.sft", hollow.original(architecture)))

    parts = {
        "vae": file("flux-vae"),
        "text_encoder": file("clip-l"),
        "text_encoder_2": file("t5-xxl"),
    }
    selections = [
        Selection(file("flux-dev"), (file("controlnet-xlabs"),), **parts),
        Selection(file("klein-9b"), vae=file("flux2-vae")),
        Selection(str(hollow.write(tmp_path / "xl.sft", hollow.sdxl()))),
    ]
    for stack in map(describe, selections):
        for part in stack.networks.values():
            assert profile_store.shipped(Design(part.class_name, config_json(part.config))), part
        assert not list(Layouts(virtual=True).check(stack))


def flux(**more):
    return hollow.original("flux-dev") | more


def unet(**changes):
    return {DENOISER + k: v for k, v in (hollow.original("sdxl-inpaint") | changes).items() if v}


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (lambda: flux(**{"distilled_guidance_layer.in_proj.weight": ONE}), "a Chroma model"),
        (lambda: flux(**{"img_in.weight": (3072, 128)}), "the Canny or Depth edition of Flux"),
        (lambda: unet(**{"label_emb.0.0.weight": (1536, 2560)}), "the SDXL refiner"),
        (lambda: unet(**{"label_emb.0.0.weight": None}), "a Stable Diffusion 1.5 or 2 model"),
        (lambda: flux(**{"img_in.weight": (3072, 196)}), "Flex.2"),
        (
            lambda: hollow.original("sdxl-inpaint", naming=0, addition_embed_type=None),
            "a Stable Diffusion 1.5 or 2 model",
        ),
        (lambda: flux(**{"txt_in.weight_scale_inv": ONE}), "quantised as fp8 with a scale for"),
        (lambda: unet() | {"edm_mean": (4,)}, "a Playground 2.5 model"),
        (
            lambda: {"control_model.zero_convs.0.0.weight": ONE},
            "a ControlNet for Stable Diffusion 1.5 or 2",
        ),
        (lambda: hollow.original("klein-9b") | {"txt_in.weight": (6144, 15360)}, "FLUX.2 dev"),
        (lambda: flux(**{"single_blocks.0.linear1.weight_scale_2": ()}), "quantised as NVFP4"),
        (lambda: flux(**{"single_blocks.0.linear1.weight_scale": (21504, 96)}), ".*MXFP8"),
        (lambda: flux(**{"txt_in.weight.quant_state.bitsandbytes__nf4": (9,)}), ".*an NF4 file"),
        (
            lambda: unet(**{"out.2.scale_weight": (1,)}),
            "an SDXL inpainting model quantised as scaled fp8",
        ),
        (
            lambda: {k: v for k, v in flux().items() if "txt_in" not in k},
            ".* lacks 'txt_in.weight'",
        ),
    ],
)
def test_what_cannot_load_is_refused_by_its_true_name(tmp_path, shapes, words):
    with pytest.raises(ModelError, match=f"^x.safetensors is {words}"):
        describe(Selection(str(hollow.write(tmp_path / "x.safetensors", shapes()))))


def test_fp8_with_scales_of_an_unknown_kind_is_refused(tmp_path):
    shapes = hollow.original("t5-xxl", naming=0) | {"shared.block_scales": ONE}
    with pytest.raises(ModelError, match=r"unknown kind, such as shared\.block_scales"):
        identify_file(hollow.write(tmp_path / "x.sft", shapes, lambda key: "F8_E4M3"))


@pytest.mark.parametrize("prefix", [DENOISER, "diffusion_model.", "model."])
def test_a_denoiser_may_have_any_usual_prefix(tmp_path, prefix):
    file = hollow.write(tmp_path / "x.sft", hollow.original("flux-dev", prefix))
    assert not list(Layouts(virtual=True).check(describe(Selection(str(file)))))


def test_a_checkpoint_with_stray_keys_of_a_lora_is_a_checkpoint(tmp_path):
    stray = {f"lora_te_final_layer_norm.lora_{half}.weight": ONE for half in ("down", "up")}
    assert identify_file(hollow.write(tmp_path / "x.sft", hollow.sdxl() | stray)).kinds == (
        "sdxl-inpaint",
    )


@pytest.mark.parametrize(
    ("name", "is_distilled"),
    [("flux-2-klein-base-4b", False), ("kleinBase4b", False), ("klein-based-anime", True)],
)
def test_only_its_name_tells_an_undistilled_klein_file(tmp_path, name, is_distilled):
    file = hollow.write(tmp_path / f"{name}.sft", hollow.original("klein-4b"))
    assert describe(Selection(str(file))).options["is_distilled"] == is_distilled


def test_a_gguf_vocabulary_is_stepped_over(tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "x.gguf", "t5encoder")
    writer.add_token_list(["a", "\u2581caf\u00e9", "xyz"])
    writer.add_token_scores([0.0, -1.0, -2.0])
    writer.add_tensor("weight", np.ones((2, 3), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    start = gguf.GGUFReader(file).tensors[0].data_offset
    assert read_entries(file) == {"weight": ("F32", (2, 3), start, start + 24)}
    file.write_bytes(file.read_bytes().partition(b"caf")[0])
    with pytest.raises(ModelError, match="has no readable GGUF header"):
        read_entries(file)


@pytest.mark.parametrize(
    ("model", "task", "instead"),
    [
        ("qwen-image-edit-2511", "flux", "qwen-image"),
        ("qwen-image", "edit", "qwen-image-edit-2511"),
    ],
)
def test_a_model_for_another_task_is_answered_with_one_of_its_family(model, task, instead):
    with pytest.raises(ModelError, match=rf"such as {instead}\.$"):
        describe(Selection(model, kinds=pipelines.kinds_of(task)))


def test_a_klein_file_is_not_taken_for_flux(tmp_path):
    file = str(hollow.write(tmp_path / "k.safetensors", hollow.original("klein-4b")))
    with pytest.raises(
        ModelError, match=r"k.safetensors is a FLUX.2 klein model, not a Flux model"
    ):
        describe(Selection(file, kinds=("flux",)))
    with pytest.raises(ModelError, match=r"flux-dev is a Flux model, not a FLUX.2 klein model"):
        describe(Selection(file, base="flux-dev"))


@pytest.mark.parametrize(
    ("part", "architecture", "words"),
    [
        ("vae", "sdxl-vae-fp16-fix", "takes 64 channels and the VAE gives 16"),
        ("text_encoder_2", "clip-g", "That second text encoder is not one for Flux"),
        ("text_encoder", "t5-xxl", r"is a second text encoder \(T5 or CLIP-G\), not a first"),
    ],
)
def test_a_part_of_another_model_is_refused(tmp_path, part, architecture, words):
    file = hollow.write(tmp_path / "x.safetensors", hollow.original(architecture))
    with pytest.raises(ModelError, match=words):
        describe(Selection("flux-dev", **{part: str(file)}))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "is cut short"),
        (lambda data: data[:8] + bytes(999), "is a GGUF file with no tensors"),
        (lambda data: b"<!DOCTYPE html>" * 9, "has no readable GGUF header"),
        (lambda data: data[:40], "has no readable GGUF header"),
        (lambda data: b"", "has no readable GGUF header"),
    ],
)
def test_a_damaged_gguf_file_says_what_became_of_it(tmp_path, damage, words):
    write_gguf({"blocks.0.weight": torch.ones(64, 64)}, file := tmp_path / "x.gguf", ["Q8_0"])
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=f"x.gguf {words}"):
        identify_file(file)
