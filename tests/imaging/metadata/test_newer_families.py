"""Other tools' pictures of Krea 2, Qwen-Image and Z-Image, wired as their own templates are."""

import pytest

from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.library import Choice, Lookup
from shardstudio.imaging.metadata.parameters import parameters_text
from shardstudio.pipelines.records.restoring import restore
from tests.imaging.metadata.foreign import assert_notes, png, values
from tests.imaging.metadata.test_comfy import PICTURE, changed, node, saving, to
from tests.imaging.metadata.test_parameters import KLEIN

# A merge's shapes do not say whether it edits.
OWN = {"merge": ("qwen", "qwen-edit")}


def find(name, kinds, family):
    """The catalog and one file of the user's, and every part."""
    if kinds[0] in ("vae", "text_encoder"):
        kind = "text_encoder" if name.startswith("qwen") and "vae" not in name else "vae"
        return Lookup(Choice(name, (kind,), "", ""))
    entry = catalog.find(name)
    own = (entry.kind,) if entry else OWN.get(name, ())
    return Lookup(Choice(name, own, "", "") if set(own) & set(kinds) else None)


@pytest.fixture
def read(tmp_path):
    return lambda **texts: restore(png(tmp_path / "a.png", **texts), find)


def workflow(model, encoder, clip_type, **sampling):
    sampling = {"steps": 8, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"} | sampling
    return {
        "unet": node("UNETLoader", unet_name=model, weight_dtype="default"),
        "clip": node("CLIPLoader", clip_name=encoder, type=clip_type, device="default"),
        "vae": node("VAELoader", vae_name="a_vae.safetensors"),
        "good": node("CLIPTextEncode", text="a sign [red] (old)", clip=to("clip")),
        "bad": node("CLIPTextEncode", text="blur [sic]", clip=to("clip")),
        "empty": node("EmptySD3LatentImage", width=1328, height=768, batch_size=1),
        "sampler": node(
            "KSampler",
            **{"model": to("unet"), "positive": to("good"), "negative": to("bad"), **sampling},
            **{"latent_image": to("empty"), "denoise": 1},
        ),
        **saving("sampler", to("vae")),
    }


def summary(result):
    return result.request.kind, result.request.model


@pytest.mark.parametrize(
    ("model", "encoder", "clip_type", "cfg", "expected"),
    [
        ("krea2_turbo_fp8_scaled", "qwen3vl_4b_fp8_scaled", "krea2", 1, "krea-2-turbo"),
        ("tuned", "qwen-renamed", "krea2", 4.5, "krea-2-raw"),
        ("qwen_image_fp8_e4m3fn", "qwen_2.5_vl_7b_fp8_scaled", "qwen_image", 4, "qwen-image"),
        ("tuned_turbo", "qwen3vl_8b_bf16", "qwen_image", 1, "qwen-image-2.1-turbo"),
        ("z_image_turbo_bf16", "qwen_3_4b", "lumina2", 1.5, "z-image-turbo"),
        ("tuned_de-turbo", "qwen_3_4b", "lumina2", 4, "z-image-base"),
        ("tuned", "qwen_3_4b", "flux2", 1, "klein-4b"),
    ],
)
def test_a_missing_model_gives_way_to_the_nearest_of_its_family(
    read, model, encoder, clip_type, cfg, expected
):
    result = read(prompt=workflow(f"{model}.safetensors", encoder, clip_type, cfg=cfg))
    assert summary(result) == ("flux", expected)
    assert values(result, "prompts", "guidance", "steps") == (("a sign [red] (old)",), cfg, 8)
    assert result.request.negative_prompt == ("" if clip_type == "flux2" else "blur [sic]")
    assert result.request.size == (1312 if "2.1" in expected else 1328, 768)


def test_an_edit_is_not_taken_for_kontext_by_the_node_that_it_borrows(read):
    graph = workflow("merge", "qwen_2.5_vl_7b", "qwen_image", steps=40, cfg=4) | PICTURE
    assert summary(read(prompt=graph)) == ("flux", "merge")
    for key, text in (("good", "make it red"), ("bad", "blur")):
        encoder = node("TextEncodeQwenImageEditPlus", prompt=text, clip=to("clip"))
        graph[f"{key}-text"] = encoder | {"inputs": encoder["inputs"] | {"image1": to("load")}}
        graph[key] = node("FluxKontextMultiReferenceLatentMethod", conditioning=to(f"{key}-text"))
    graph["shift"] = node("ModelSamplingAuraFlow", model=to("unet"), shift=3.1)
    graph["norm"] = node("CFGNorm", model=to("shift"), strength=1)
    graph = changed(graph, "sampler", model=to("norm"), latent_image=to("start"))
    result = read(prompt=graph)
    assert summary(result) == ("edit", "merge")
    assert values(result, "prompts", "negative_prompt", "guidance", "size") == (
        *(("make it red",), "blur", 4, None),
    )
    assert_notes(result, "ModelSamplingAuraFlow")
    absent = changed(graph, "unet", unet_name="qwen-aio.safetensors")
    assert summary(read(prompt=absent)) == ("edit", "qwen-image-edit-2511")


def test_one_node_has_both_prompts_and_its_pictures_make_it_an_edit(read):
    graph = workflow("qwen-image-2.1", "qwen-renamed", "qwen_image", cfg=2) | {
        "cache": node("QwenImage21Cache", model=to("unet"), device="auto"),
        "both": node(
            "TextEncodeQwenImage21",
            **{"clip": to("clip"), "prompt": "a cat", "negative_prompt": "dog", "resolution": 1024},
        ),
        "shape": node("ResolutionSelector", aspect_ratio="16:9 (Widescreen)", megapixels=1.0),
        "empty": node("EmptyLatentImage", width=to("shape"), height=to("shape", 1)),
    }
    graph = changed(graph, "shape", multiple=32)
    graph = changed(graph, "sampler", model=to("cache"), positive=to("both"))
    graph = changed(graph, "sampler", negative=to("both", 1))
    drawn = read(prompt=graph)
    assert summary(drawn) == ("flux", "qwen-image-2.1")
    assert values(drawn, "prompts", "negative_prompt", "size") == (("a cat",), "dog", (1376, 768))
    assert_notes(drawn)

    custom = read(prompt=changed(graph, "shape", preset="2K"))
    assert custom.request.size is None
    assert_notes(custom, "width input", "height input", "ResolutionSelector.")

    graph = changed(graph | PICTURE, "both", **{"images.image_1": to("load")})
    graph = changed(graph, "sampler", latent_image=to("both", 2))
    edited = read(prompt=changed(graph, "unet", unet_name="tuned.safetensors"))
    assert (*summary(edited), edited.request.size) == ("edit", "qwen-image-2.1", None)
    assert_notes(edited, "is not here")
    assert_notes(read(prompt=changed(graph, "both", resolution=2048)), "The size is left out")


def test_a_control_that_patches_the_model_hides_neither_it_nor_itself(read):
    graph = workflow("z-image-turbo", "qwen_3_4b", "lumina2") | PICTURE
    graph["patch"] = node("ModelPatchLoader", name="union.safetensors")
    graph["net"] = node(
        "QwenImageDiffsynthControlnet", model=to("unet"), model_patch=to("patch"), image=to("load")
    )
    graph["bad"] = node("ConditioningZeroOut", conditioning=to("good"))
    result = read(prompt=changed(graph, "sampler", model=to("net")))
    assert values(result, "model", "negative_prompt") == ("z-image-turbo", "")
    assert list(result.losses) == ["controls"]
    assert_notes(result, "ControlNets are not restored")


def test_a_mask_makes_it_inpainting_and_references_that_are_lost_are_named(read):
    graph = workflow("qwen-image", "qwen_2.5_vl_7b", "qwen_image") | PICTURE
    graph["masked"] = node("SetLatentNoiseMask", samples=to("start"), mask=to("load", 1))
    masked = read(prompt=changed(graph, "sampler", latent_image=to("masked")))
    assert summary(masked) == ("inpaint", "qwen-image")
    graph = workflow("krea-2-turbo", "qwen3vl_4b", "krea2") | PICTURE
    graph["good"] = node(
        "TextEncodeQwenImageEditPlus", prompt="a", clip=to("clip"), image1=to("load")
    )
    assert_notes(read(prompt=graph), "reference pictures")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("Model: tuned, Module 1: ae, Module 2: qwen_3_4b, Shift: 3", "z-image-base"),
        ("Model: tuned, Module 1: qwen_3_4b, Module 2: ae, Distilled CFG Scale: 3", "z-image-base"),
        ("Model: tuned, Module 1: qwen_image_vae, Module 2: qwen3vl_4b_bf16", "krea-2-raw"),
        ("Model: qwen_image_edit_2511, Module 1: qwen_2.5_vl_7b", "qwen-image-edit-2511"),
        ("Model: qwen_image_2.1_bf16", "qwen-image-2.1"),
    ],
)
def test_forge_neo(read, fields, expected):
    lines = r"a \(b\)", r"Negative prompt: c \[d\]", f"Steps: 9, CFG scale: 4, {fields}"
    result = read(parameters="\n".join(lines))
    assert values(result, "model", "prompts", "negative_prompt", "guidance") == (
        *(expected, ("a (b)",), "c [d]", 4),
    )
    assert any("Shift" in note for note in result.notes) == ("Shift" in fields)


@pytest.mark.parametrize("vae", ["", ", Module 2: full_encoder_small_decoder"])
def test_kleins_name_outweighs_the_encoder_that_it_shares_with_z_image(read, vae):
    text = f"a\nSteps: 4, Model: flux-2-klein-4b, Module 1: qwen_3_4b{vae}"
    assert read(parameters=text).request.model == "klein-4b"


def test_a_t5_outweighs_a_vae_that_is_named_for_z_image(read):
    text = "a\nSteps: 9, Model: tuned, Module 1: zImage_vae, Module 2: t5xxl_fp16"
    assert read(parameters=text).request.model is None  # the default, which is FLUX.1


@pytest.mark.parametrize(
    ("base", "more", "expected"),
    [
        ("z-image", {"qwen3_encoder": {"name": "qwen-a"}}, ("flux", "z-image-base")),
        ("krea-2", {"qwen3_vl_encoder": {"name": "qwen-a"}}, ("flux", "krea-2-raw")),
        (
            "qwen-image",
            {"qwen_image_qwen_vl_encoder": {"name": "qwen-a"}, "ref_images": [{}]},
            ("edit", "qwen-image-edit-2511"),
        ),
    ],
)
def test_invoke_reads_no_weights_for_these(read, base, more, expected):
    fields = {"positive_prompt": "C++ (old)", "negative_prompt": "B- [c]", "cfg_scale": 4}
    result = read(invokeai_metadata=fields | {"model": {"name": "Tuned", "base": base}} | more)
    assert summary(result) == expected
    assert values(result, "prompts", "negative_prompt", "guidance", "text_encoder") == (
        *(("C++ (old)",), "B- [c]", 4, "qwen-a"),
    )
    assert_notes(result, "is not here")


def test_guidance_that_is_off_is_written_as_other_tools_switch_it_off():
    assert "CFG scale: 1, Seed" in parameters_text(KLEIN | {"guidance": 0})
