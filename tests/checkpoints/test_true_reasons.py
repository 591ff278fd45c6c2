"""An ordinary file loads, and any other is refused for a reason that is true."""

import json

import diffusers
import pytest
import torch

from app.checkpoints import Selection, describe
from app.checkpoints.kinds import identify_file
from app.checkpoints.loras.kinds import lora_families
from app.checkpoints.stored import read_stored
from app.engine.resolve import Resolver
from app.errors import BadInput, ModelError
from app.requests import EditRequest
from app.settings import Settings
from app.worker import loading, weights
from tests import tiny
from tests.checkpoints import hollow, originals
from tests.checkpoints.test_loras import full_size, matched

ONE = (2, 2)


@pytest.mark.parametrize("naming", [0, 1], ids=["diffusers", "original"])
def test_a_small_decoder_has_its_own_widths(tmp_path, naming):
    shapes = hollow.original(
        "flux2-vae", "", naming, decoder_block_out_channels=(96, 192, 384, 384)
    )
    file = hollow.write(tmp_path / "full_encoder_small_decoder.sft", shapes)
    vae = describe(Selection("klein-4b", vae=str(file))).networks["vae"]
    assert vae.config["decoder_block_out_channels"] == [96, 192, 384, 384]
    weights.Weights(vae, weights.layout_of(loading.build(vae)))


def test_a_small_decoder_gives_the_picture_of_diffusers(models, tmp_path):
    config = diffusers.AutoencoderKLFlux2.load_config(models / "klein/vae")
    config["block_out_channels"] = [2 * width for width in config["block_out_channels"]]
    config["decoder_block_out_channels"] = [width // 2 for width in config["block_out_channels"]]
    stock = tiny.built(5, lambda: diffusers.AutoencoderKLFlux2.from_config(config))
    file = originals.save(stock.state_dict(), tmp_path / "small.safetensors")
    part = describe(Selection(str(models / "klein"), vae=str(file))).networks["vae"]
    ours, spot = loading.build(part), loading.Spot(torch.device("cpu"), torch.float32)
    list(loading.fill(part, ours, lambda _: spot))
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


def test_nvfp4_scales_are_read_from_their_tiles(tmp_path):
    """Wider and taller than one tile, and no multiple of it."""
    stored, meant = originals.quantised({"blocks.0.weight": torch.randn(144, 96)}, "nvfp4")
    file = originals.save(stored, tmp_path / "x.safetensors")
    (weight,) = read_stored(file).values()
    unpacked = weights.MappedFile(file).values(weight).unpacked(torch.float32)
    torch.testing.assert_close(unpacked, meant["blocks.0.weight"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre_quant_scale": torch.ones(64)}, "NVFP4 with scales of an unknown kind"),
        ({"comfy_quant": None, "input_scale": torch.ones(())}, "NVFP4 in another layout"),
        ({"weight_scale": torch.ones(16, 4).byte()}, "NVFP4 in another layout"),
        (
            {"comfy_quant": torch.tensor([*json.dumps({"convrot": True}).encode()]).byte()},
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
        ({"txtfusion.projector.weight": (1, 12)}, "is a Krea 2 model, which is not supported"),
        ({"txt_in.text_norm.weight": (9,)}, "is a Qwen-Image-2.1 model"),
        ({"cap_pad_token": (1, 9)}, "is a Z-Image model"),
        ({"blocks.0.cross_attn.q_proj.bias": (9,)}, "is no model of SDXL or Flux"),
        ({"double_blocks.0.img_attn.qkv.bias": (9,)}, "int8.* bf16, fp8, GGUF or NF4 release"),
        ({"model.layers.0.self_attn.q_norm.weight": (9,)}, "Use its bf16 or fp8 safetensors"),
        ({"input_blocks.1.0.bias": (9,)}, "Use its fp16 release"),
    ],
)
def test_an_int8_file_is_told_of_another_release_only_if_that_loads(tmp_path, marks, words):
    shapes = marks | {"a.weight": ONE, "a.weight_scale": (2, 1)}
    file = hollow.write(tmp_path / "x.sft", shapes, lambda k: "I8" if k == "a.weight" else "F32")
    with pytest.raises(ModelError, match=words) as refusal:
        identify_file(file)
    assert ("release" in str(refusal.value)) == ("Use its" in words or "release" in words)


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
        ("diffusion_model.blocks.0.attn.wq", 6144, "Krea 2"),
        ("diffusion_model.blocks.0.cross_attn.q", 5120, "Wan"),
        ("diffusion_model.blocks.0.cross_attn.q_proj", 2048, "another model, or"),
        ("diffusion_model.layers.0.attention.to_q", 3840, "Z-Image"),
        ("diffusion_model.layers.0.attention.qkv", 2304, "another model, or"),
    ],
)
def test_a_loras_family_is_named_on_evidence(layer, width, words):
    with pytest.raises(ModelError, match=f"was made for {words}"):
        lora_families("x", lora_on(layer, width))


def test_plain_attention_layers_are_not_said_to_be_fluxs():
    with pytest.raises(BadInput, match="this model has no layer"):
        matched("sdxl-inpaint", lora_on("transformer.transformer_blocks.0.attn.to_q", 1536))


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


def test_a_checkpoint_of_a_compiled_model_is_known(tmp_path):
    file = hollow.write(tmp_path / "x.sft", hollow.original("flux-schnell", "_orig_mod."))
    assert identify_file(file).kinds == ("flux",)
