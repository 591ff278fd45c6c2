"""Full-size files of the families that read Qwen's language models: what each is taken for."""

import functools

import pytest

from shardstudio.checkpoints import Selection, describe
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.checkpoints.hub.download import missing_bytes, missing_helpers
from shardstudio.engine.fleet.profiles import Layouts
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import ModelError
from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Design, config_json
from shardstudio.requests.tasks import DrawRequest, EditRequest
from shardstudio.runtime.weights import files
from shardstudio.settings import Settings
from tests.checkpoints import hollow, qwen_originals
from tests.checkpoints.qwen_originals import encoder

_VAE = functools.partial(qwen_originals.wan_vae, is_nested=False)
_OLD_ENCODER = functools.partial(encoder, vision="visual.")
# By ComfyUI's name, each file's architecture in the catalog and its renaming.
FILES = {
    "krea2_turbo_bf16": ("krea-2", qwen_originals.krea),
    "qwen_image_2.1_bf16": ("qwen-image-2.1", qwen_originals.qwen21),
    "qwen_image_bf16": ("qwen-image", dict),
    "z_image_turbo_bf16": ("z-image", qwen_originals.z_image),
    "qwen3vl_4b_bf16": ("krea-2-qwen3-vl", encoder),
    "qwen3vl_8b_bf16": ("qwen-image-2.1-qwen3-vl", encoder),
    "qwen_2.5_vl_7b": ("qwen2.5-vl", _OLD_ENCODER),
    "qwen_3_4b": ("z-image-qwen3", encoder),
    "qwen_image_vae": ("qwen-image-vae", _VAE),
    "qwen_image_2.1_vae_bf16": ("qwen-image-2.1-vae", functools.partial(_VAE, is_nested=True)),
    "Qwen-Image-InstantX-ControlNet-Union": ("qwen-union", dict),
    "Z-Image-Turbo-Fun-Controlnet-Union-2.1-8steps": ("z-image-union", dict),
}


@functools.cache
def shapes_of(name):
    architecture, naming = FILES[name]
    layout = files.layout_of(hollow.built(architecture))
    state = hollow.on_meta(layout)
    return {key: tuple(tensor.shape) for key, tensor in naming(state).items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With files of the same shapes and other models, which are larger and so come first."""
    root = tmp_path_factory.mktemp("comfy")
    for name in FILES:
        hollow.write(root / f"{name}.safetensors", shapes_of(name))
    hollow.write(root / "ae.safetensors", hollow.original("flux-vae"))
    hollow.write(root / "klein.safetensors", hollow.original("klein-4b"))
    marked = shapes_of("qwen_image_bf16") | {"__index_timestep_zero__": (0,)}
    hollow.write(root / "marked.safetensors", marked)
    for name, like in (
        ("wan_2.1_vae", "qwen_image_vae"),
        ("qwen_4b_ace15", "qwen_3_4b"),
        ("qwen3vl_4b_abliterated", "qwen3vl_4b_bf16"),
    ):
        hollow.write(root / f"{name}.safetensors", shapes_of(like), lambda key: "F32")
    return root


@pytest.fixture(scope="module")
def resolver(folder):
    return Resolver(Settings(models_dir=folder), virtual=True)


@pytest.mark.parametrize(
    ("name", "kinds", "families"),
    [
        ("krea2_turbo_bf16", ("krea",), ()),
        ("qwen_image_2.1_bf16", ("qwen-2.1",), ()),
        ("qwen_image_bf16", ("qwen", "qwen-edit"), ()),
        ("marked", ("qwen-edit",), ()),
        ("z_image_turbo_bf16", ("z-image",), ()),
        ("qwen3vl_4b_bf16", ("text_encoder",), ("krea",)),
        ("qwen3vl_8b_bf16", ("text_encoder",), ("qwen21",)),
        ("qwen_2.5_vl_7b", ("text_encoder",), ("qwen",)),
        ("qwen_3_4b", ("text_encoder",), ("klein", "z_image")),
        ("qwen_image_vae", ("vae",), ("krea", "qwen")),
        ("qwen_image_2.1_vae_bf16", ("vae",), ("qwen21",)),
        ("Qwen-Image-InstantX-ControlNet-Union", ("controlnet",), ("qwen",)),
        ("Z-Image-Turbo-Fun-Controlnet-Union-2.1-8steps", ("controlnet",), ("z_image",)),
    ],
)
def test_a_file_is_known_by_what_it_holds(folder, name, kinds, families):
    assert identify_file(folder / f"{name}.safetensors") == (kinds, families)


@pytest.mark.parametrize(
    ("task", "model", "text_encoder", "vae"),
    [
        (DrawRequest, "krea2_turbo_bf16", "qwen3vl_4b_bf16", "qwen_image_vae"),
        (EditRequest, "qwen_image_2.1_bf16", "qwen3vl_8b_bf16", "qwen_image_2.1_vae_bf16"),
        (DrawRequest, "qwen_image_bf16", "qwen_2.5_vl_7b", "qwen_image_vae"),
        (EditRequest, "marked", "qwen_2.5_vl_7b", "qwen_image_vae"),
        (DrawRequest, "z_image_turbo_bf16", "qwen_3_4b", "ae"),
    ],
)
def test_a_denoiser_finds_its_parts_and_needs_no_base_and_no_new_trace(
    resolver, task, model, text_encoder, vae
):
    chosen = resolver.choose(task(model=f"{model}.safetensors"), owner=True)
    found = {"text_encoder": f"{text_encoder}.safetensors", "vae": f"{vae}.safetensors"}
    assert chosen.found == found
    for part in chosen.stack.networks.values():
        assert profile_store.shipped(Design(part.class_name, config_json(part.config))), part
    assert not list(Layouts(virtual=True).check(chosen.stack))
    assert not missing_bytes(chosen.stack, {})
    assert not any(missing_helpers(chosen.stack).values())
    assert chosen.stack.configs["transformer"].get("zero_cond_t", False) == (model == "marked")


def test_klein_takes_qwen3_among_them(resolver):
    chosen = resolver.choose(EditRequest(model="klein.safetensors"), owner=True)
    assert chosen.found == {"text_encoder": "qwen_3_4b.safetensors"}


@pytest.mark.links
def test_a_lookalike_is_not_taken_though_there_is_no_other(folder, tmp_path):
    for name in ("z_image_turbo_bf16", "krea2_turbo_bf16", "qwen_4b_ace15", "wan_2.1_vae"):
        (tmp_path / f"{name}.sft").symlink_to(folder / f"{name}.safetensors")
    resolver = Resolver(Settings(models_dir=tmp_path), virtual=True)
    for model in ("z_image_turbo_bf16.sft", "krea2_turbo_bf16.sft"):
        assert not resolver.choose(DrawRequest(model=model), owner=True).found


@pytest.mark.parametrize(
    ("model", "part", "file", "words"),
    [
        ("klein-4b", "text_encoder", "qwen3vl_4b_bf16", "not one for FLUX.2 klein"),
        ("z-image-turbo", "text_encoder", "qwen3vl_4b_bf16", "not one for Z-Image"),
        ("krea-2-turbo", "text_encoder", "qwen_3_4b", "not one for Krea 2"),
        ("krea-2-turbo", "text_encoder", "qwen3vl_8b_bf16", "2560 wide.*Use qwen3vl_4b"),
        ("qwen-image", "text_encoder", "qwen3vl_8b_bf16", "not one for Qwen-Image"),
        ("qwen-image-2.1", "vae", "qwen_image_vae", "not one for Qwen-Image-2.1"),
        ("krea-2-turbo", "vae", "ae", "not one for Krea 2"),
    ],
)
def test_another_familys_part_is_refused(folder, model, part, file, words):
    with pytest.raises(ModelError, match=words):
        describe(Selection(model, **{part: str(folder / f"{file}.safetensors")}))


def test_an_encoder_that_was_cut_short_for_klein_serves_only_klein(tmp_path):
    cut = tuple(f"model.layers.{number}." for number in range(28, 36))
    shapes = {
        key: shape for key, shape in shapes_of("qwen_3_4b").items() if not key.startswith(cut)
    }
    file = str(hollow.write(tmp_path / "x.sft", shapes))
    assert describe(Selection("klein-4b", text_encoder=file)).networks["text_encoder"].files
    with pytest.raises(ModelError, match="has 28 layers, and Z-Image needs one of 36"):
        describe(Selection("z-image-turbo", text_encoder=file))


NAMES = {
    "krea2_turbo_bf16": {
        "raw": ("raw", "krea2_raw_fp8_scaled", "Krea-2-Raw-Q4_K_M", "krea2RawMix", "krea2_base"),
        "turbo": ("turbo", "krea2_turbo_raw_merge", "strawberry_drawing", "krea2_based"),
    },
    "qwen_image_2.1_bf16": {
        "turbo": ("qwen_image_2.1_turbo_int8_convrot", "qwenimage21turbo"),
        "base": ("qwen_image_2.1_bf16", "mine"),
    },
    "qwen_image_bf16": {
        "plain": ("qwen_image_2512_fp8", "qwen-image-Q4_K_M", "qwenImage_20251103", "mine"),
        "edit-2509": ("qwen_image_edit_2509_fp8_e4m3fn", "Qwen-Image-Edit-2509-Q8_0"),
        "edit-2511": ("qwen-image-edit-2511-Q4_K_M", "qwen_image_edit_fp8_2511"),
    },
    "z_image_turbo_bf16": {
        "base": ("z_image_bf16", "z-image-Q4_K_M", "z-image-F16", "zImageBase", "z_image_de_turbo"),
        "turbo": ("z_image_turbo_nvfp4", "jade_turbo", "zImageBasedMix", "z_image_finetune"),
    },
}


@pytest.mark.parametrize("file", NAMES)
@pytest.mark.links
def test_a_files_name_tells_its_variant(folder, tmp_path, file):
    for variant, names in NAMES[file].items():
        for name in names:
            (link := tmp_path / f"{name}.safetensors").symlink_to(folder / f"{file}.safetensors")
            stack = describe(Selection(str(link)))
            assert stack.variant == variant, name
            assert stack.options.get("is_distilled", False) == (variant == "turbo")
            assert stack.configs["transformer"].get("zero_cond_t", False) == ("2511" in variant)


def test_flux_krea_is_flux(tmp_path):
    file = hollow.write(tmp_path / "flux1-krea-dev.safetensors", hollow.original("flux-dev"))
    stack = describe(Selection(str(file)))
    assert (stack.family.name, stack.variant) == ("flux", "dev")


@pytest.mark.parametrize("name", ["qwen_image_edit_fp8_e4m3fn", "Qwen_Image_Edit-Q4_K_M"])
@pytest.mark.links
def test_the_first_qwen_image_edit_is_not_taken_for_a_later_one(folder, tmp_path, name):
    (link := tmp_path / f"{name}.safetensors").symlink_to(folder / "qwen_image_bf16.safetensors")
    with pytest.raises(ModelError, match=r"the first Qwen-Image-Edit.*Use Edit-2509 or Edit-2511"):
        describe(Selection(str(link)))


@pytest.mark.parametrize(("count", "places"), [(3, [0, 10, 20]), (6, [0, 5, 10, 15, 20, 25])])
def test_a_smaller_z_image_controlnet_steers_the_published_layers(tmp_path, count, places):
    cut = tuple(f"control_layers.{number}." for number in range(count, 15))
    whole = shapes_of("Z-Image-Turbo-Fun-Controlnet-Union-2.1-8steps")
    file = hollow.write(
        tmp_path / "x.sft", {k: v for k, v in whole.items() if not k.startswith(cut)}
    )
    stack = describe(Selection("z-image-turbo", (str(file),)))
    assert stack.configs["controlnet"]["control_layers_places"] == places


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"control_img_in.weight": (3072, 132)}, "a Fun ControlNet for Qwen-Image"),
        ({"controlnet_blocks.0.y_rms.weight": (3072,)}, "DiffSynth's blockwise ControlNet"),
        ({"encoder.conv1.weight": (96, 4, 3, 3, 3)}, "the VAE of Qwen-Image-Layered"),
        ({"encoder.conv1.weight": (160, 12, 3, 3, 3)}, "the VAE of a video model"),
    ],
)
def test_their_relatives_are_refused_by_their_true_names(tmp_path, shapes, words):
    rest = shapes_of("qwen_image_vae") if "VAE" in words else {}
    with pytest.raises(ModelError, match=f"is {words}"):
        identify_file(hollow.write(tmp_path / "x.sft", rest | shapes))
