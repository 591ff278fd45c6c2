"""An ordinary file loads, and any other is refused for a reason that is true."""

import json

import diffusers
import pytest
import torch

from shardstudio.checkpoints import Selection, describe
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.checkpoints.formats.stored import read_stored
from shardstudio.checkpoints.loras.matching import lora_families
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput, ModelError
from shardstudio.requests.tasks import DrawRequest, EditRequest
from shardstudio.runtime.weights import files, loading
from shardstudio.settings import Settings
from tests import tiny
from tests.checkpoints import hollow, originals
from tests.checkpoints.loras.test_loras import full_size, matched

ONE = (2, 2)


@pytest.mark.parametrize("naming", [0, 1], ids=["diffusers", "original"])
def test_a_small_decoder_has_its_own_widths(tmp_path, naming):
    shapes = hollow.original(
        "flux2-vae", "", naming, decoder_block_out_channels=(96, 192, 384, 384)
    )
    file = hollow.write(tmp_path / "full_encoder_small_decoder.sft", shapes)
    vae = describe(Selection("klein-4b", vae=str(file))).networks["vae"]
    assert vae.config["decoder_block_out_channels"] == [96, 192, 384, 384]
    files.Weights(vae, files.layout_of(loading.build(vae)))


def test_a_small_decoder_gives_the_picture_of_diffusers(models, tmp_path):
    config = diffusers.AutoencoderKLFlux2.load_config(models / "klein/vae")
    config["block_out_channels"] = [2 * width for width in config["block_out_channels"]]
    config["decoder_block_out_channels"] = [width // 2 for width in config["block_out_channels"]]
    stock = tiny.built(5, lambda: diffusers.AutoencoderKLFlux2.from_config(config))
    file = originals.save(stock.state_dict(), tmp_path / "small.safetensors")
    part = describe(Selection(str(models / "klein"), vae=str(file))).networks["vae"]
    ours, spot = loading.build(part), loading.Spot(torch.device("cpu"), torch.float32)
    loading.fill(part, ours, lambda _: spot)
    latents = torch.randn(1, config["latent_channels"], 4, 4)
    torch.testing.assert_close(ours.decode(latents).sample, stock.decode(latents).sample)


def test_a_lone_file_that_would_not_load_is_not_chosen(tmp_path):
    hollow.write(tmp_path / "klein.sft", hollow.original("klein-4b"))
    vae, qwen = hollow.original("flux2-vae"), hollow.original("klein-4b-qwen3", naming=0)
    hollow.write(tmp_path / "flux2-vae.sft", {k: v for k, v in vae.items() if "mid" not in k})
    hollow.write(tmp_path / "qwen3vl_4b.sft", qwen | {"model.visual.merger.norm.weight": (9,)})
    hollow.write(tmp_path / "qwen_3_4b.sft", qwen)
    resolver = Resolver(Settings(models_dir=tmp_path), virtual=True)
    chosen = resolver.choose(EditRequest(model="klein.sft"), owner=True)
    assert chosen.found == {"text_encoder": "qwen_3_4b.sft"}


ROTATED = {"format": "nvfp4", "convrot": True}


def test_nvfp4_scales_are_read_from_their_tiles(tmp_path):
    """Wider and taller than one tile, and no multiple of it."""
    stored, meant = originals.quantised({"blocks.0.weight": torch.randn(144, 96)}, "nvfp4")
    file = originals.save(stored, tmp_path / "x.safetensors")
    (weight,) = read_stored(file).values()
    unpacked = files.MappedFile(file).values(weight).dequantise(torch.float32)
    torch.testing.assert_close(unpacked, meant["blocks.0.weight"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre_quant_scale": torch.ones(64)}, "NVFP4 with scales of an unknown kind"),
        ({"comfy_quant": None}, "NVFP4 in another layout"),
        ({"weight_scale": torch.ones(16, 4).byte()}, "NVFP4 in another layout"),
        (
            {"comfy_quant": torch.tensor([*json.dumps(ROTATED).encode()]).byte()},
            "rotated",
        ),
    ],
)
def test_values_that_are_kept_in_another_way_are_refused(tmp_path, changes, words):
    stored, _ = originals.quantised({"blocks.0.weight": torch.randn(16, 64)}, "nvfp4")
    stored |= {f"blocks.0.{name}": tensor for name, tensor in changes.items()}
    file = originals.save({k: v for k, v in stored.items() if v is not None}, tmp_path / "x.sft")
    with pytest.raises(ModelError, match=words):
        read_stored(file)


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ({"siglip_embedder.0.weight": (9,)}, "is Z-Image Omni, which is not supported"),
        ({"head.modulation": (1, 2, 9)}, "is a Wan model"),
        ({"blocks.0.cross_attn.q_proj.bias": (9,)}, "is no model of FLUX.1, SDXL,"),
    ],
)
def test_an_int8_file_of_another_family_is_told_of_no_other_release(tmp_path, marks, words):
    refusal = int8_refusal(tmp_path, marks)
    assert (words in refusal, "release" in refusal) == (True, False)


def int8_refusal(folder, shapes):
    shapes = shapes | {"a.weight": ONE, "a.weight_scale": (2, 1)}
    file = hollow.write(folder / "x.sft", shapes, lambda k: "I8" if k == "a.weight" else "F32")
    with pytest.raises(ModelError) as refusal:
        identify_file(file)
    return str(refusal.value)


def shapes_of(class_name, **config):
    with torch.device("meta"):
        return dict(files.layout_of(getattr(diffusers, class_name)(**config)))


@pytest.mark.parametrize(
    ("architecture", "releases"),
    [
        ("flux-dev", "bf16, int8, fp8, GGUF or NF4"),
        ("controlnet-5", "bf16, int8, fp8, GGUF or NF4"),
        ("klein-4b-qwen3", "bf16, int8, fp8 or GGUF"),
        ("t5-xxl", "fp16, int8, fp8 or GGUF"),
        ("sdxl-inpaint", "fp16"),
    ],
)
def test_int8_without_a_recipe_is_told_of_the_releases_that_load(tmp_path, architecture, releases):
    refusal = int8_refusal(tmp_path, hollow.original(architecture))
    assert refusal.endswith(f"recipe, which is not supported. Use its {releases} release.")


@pytest.mark.parametrize(
    ("class_name", "config", "words"),
    [
        ("FluxTransformer2DModel", {"in_channels": 128, "out_channels": 64}, "Canny or Depth"),
        ("LongCatImageTransformer2DModel", {}, "is no model of FLUX.1, SDXL,"),
        ("OvisImageTransformer2DModel", {}, "is no model of FLUX.1, SDXL,"),
        ("BriaTransformer2DModel", {}, "is no model of FLUX.1, SDXL,"),
        ("HunyuanVideoTransformer3DModel", {}, "is a Hunyuan model"),
    ],
)
def test_fluxs_blocks_alone_earn_no_advice_of_a_release(tmp_path, class_name, config, words):
    shapes = shapes_of(class_name, num_layers=1, num_single_layers=1, **config)
    refusal = int8_refusal(tmp_path, shapes)
    assert (words in refusal, "release" in refusal) == (True, False)


def test_a_video_unet_is_not_taken_for_stable_diffusion(tmp_path):
    shapes = shapes_of("UNetSpatioTemporalConditionModel")
    with pytest.raises(ModelError, match="is a video model"):
        identify_file(hollow.write(tmp_path / "x.sft", shapes))
    lora = {}
    for key in (key for key in shapes if key.endswith("attn2.to_k.weight")):
        lora |= lora_on(key.removesuffix(".weight"), shapes[key][1])
    with pytest.raises(ModelError, match="was made for a video model"):
        lora_families("x", lora)


@pytest.mark.parametrize(
    "name",
    ["blocks.0.cross_attn.q_proj", "transformer_blocks.0.img_mod.1", "image_proj.a", "clip_g.a"],
)
def test_a_layer_that_several_families_have_names_none(tmp_path, name):
    assert not identify_file(hollow.write(tmp_path / "x.sft", {f"{name}.weight": ONE})).kinds


def lora_on(layer, width):
    return {f"{layer}.lora_A.weight": (1, width), f"{layer}.lora_B.weight": (width, 1)}


@pytest.mark.parametrize(
    ("layer", "width", "words"),
    [
        ("diffusion_model.blocks.0.cross_attn.q", 5120, "Wan"),
        ("diffusion_model.blocks.0.cross_attn.q_proj", 2048, "another model, or"),
        ("diffusion_model.layers.0.attention.qkv", 4608, "another model, or"),
        ("diffusion_model.layers.0.attention.qkv", 2304, "another model, or"),
    ],
)
def test_a_loras_family_is_named_on_evidence(layer, width, words):
    with pytest.raises(ModelError, match=f"was made for {words}"):
        lora_families("x", lora_on(layer, width))


@pytest.mark.parametrize(
    ("model", "layer", "width"),
    [
        ("sdxl-inpaint", "transformer_blocks.0.attn.to_q", 1536),
        ("klein-4b", "single_transformer_blocks.31.attn.to_q", 3072),
        ("klein-4b", "joint_transformer_blocks.0.attn.to_q", 3072),
        ("flux-dev", "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q", 640),
    ],
)
def test_a_lora_on_layers_that_several_families_have_names_none(model, layer, width):
    with pytest.raises(BadInput, match="or has a layout that is not known"):
        matched(model, lora_on(f"transformer.{layer}", width))


def test_a_lora_with_kleins_own_layers_is_named():
    with pytest.raises(BadInput, match=r"it is for FLUX\.2 klein"):
        matched("flux-dev", full_size("klein-4b", ""))


@pytest.mark.parametrize(
    ("prefix", "inner"),
    [
        ("transformer._orig_mod.", ""),
        ("_orig_mod.", ""),
        ("base_model.model._orig_mod.module.", ""),
        ("transformer.", "_orig_mod."),
        ("transformer.", "_checkpoint_wrapped_module."),
        ("lora_unet__orig_mod_", ""),
    ],
)
def test_a_lora_of_a_compiled_model_finds_the_same_layers(prefix, inner):
    def targets(shapes):
        return [own for _, own in matched("flux-dev", shapes).placed]

    plain = full_size("flux-dev", "", r"blocks\.0\.attn", naming=0)
    wrapped = {prefix + key.replace(".attn.", f".{inner}attn."): s for key, s in plain.items()}
    assert len(targets(plain)) == len(plain) // 2
    assert targets(wrapped) == targets(plain)


@pytest.mark.parametrize(
    ("architecture", "prefix", "kind"),
    [
        ("flux-schnell", "_orig_mod.", "flux"),
        ("flux-schnell", "module._orig_mod.", "flux"),
        ("flux-schnell", "transformer.", "flux"),
        ("sdxl-inpaint", "module.model.diffusion_model.", "sdxl-inpaint"),
        ("sdxl-inpaint", "unet.", "sdxl-inpaint"),
        ("controlnet-5", "module.", "controlnet"),
    ],
)
def test_a_checkpoint_that_was_saved_in_a_wrapper_loads(tmp_path, architecture, prefix, kind):
    file = str(hollow.write(tmp_path / "x.sft", hollow.original(architecture, prefix)))
    is_net = kind == "controlnet"
    stack = describe(Selection("flux-dev", (file,)) if is_net else Selection(file, kinds=(kind,)))
    part = stack.networks[kind if is_net else stack.denoiser]
    files.Weights(part, files.layout_of(hollow.built(architecture)))


def test_a_tiny_vae_in_a_single_file_loads_but_only_when_asked_for(tmp_path):
    stock = tiny.built(5, lambda: diffusers.AutoencoderTiny(latent_channels=16))
    file = originals.save(stock.state_dict(), tmp_path / "taef1.safetensors")
    part = describe(Selection("flux-dev", vae=str(file))).networks["vae"]
    ours, spot = loading.build(part), loading.Spot(torch.device("cpu"), torch.float32)
    loading.fill(part, ours, lambda _: spot)
    latents = torch.randn(1, 16, 2, 2)
    torch.testing.assert_close(ours.decode(latents).sample, stock.decode(latents).sample)
    assert (ours.config.scaling_factor, ours.config.shift_factor) == (1, 0)
    hollow.write(tmp_path / "dev.sft", hollow.original("flux-dev"))
    resolver = Resolver(Settings(models_dir=tmp_path), virtual=True)
    assert not resolver.choose(DrawRequest(model="dev.sft"), owner=True).found
    half = originals.save(stock.decoder.layers[1:].state_dict(), tmp_path / "half.safetensors")
    with pytest.raises(ModelError, match="one half of a tiny VAE"):
        identify_file(half)


def test_a_wrong_vae_is_not_told_of_another_familys():
    with pytest.raises(ModelError, match=r"not a VAE\. Choose another, or leave it out"):
        describe(Selection("flux-dev", vae="union-pro"))
