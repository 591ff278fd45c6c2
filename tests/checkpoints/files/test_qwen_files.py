"""ComfyUI's files of the families that read Qwen's language models, small and with real values."""

import functools
import json
from dataclasses import replace

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters

from shardstudio.checkpoints import Selection, describe
from shardstudio.checkpoints.files.kinds import identify_file
from shardstudio.errors import BadInput, ModelError
from shardstudio.runtime.weights import files, loading
from shardstudio.runtime.weights.int8 import Int8
from shardstudio.runtime.weights.packed import PackedLinear
from tests import int8, jobs, tiny_qwen
from tests.checkpoints import hollow, originals, qwen_originals
from tests.checkpoints.originals import DENOISER, load_original, save, under
from tests.checkpoints.qwen_originals import encoder, llama_cpp, write_gguf
from tests.pipelines.qwen_cases import CASES, QwenCase, draw

DENOISERS = {
    "krea": qwen_originals.krea,
    "qwen21": qwen_originals.qwen21,
    "qwen": dict,
    "z-image": qwen_originals.z_image,
}
FLAT_VAE, NESTED_VAE = (functools.partial(qwen_originals.wan_vae, is_nested=n) for n in (0, 1))
FORMS = "plain", "int8", "scaled fp8", "gguf"
QWEN21_TEXT = QwenCase(draw("qwen21", guidance=1), tiny_qwen.qwen21)


def pipe_of(family):
    return getattr(tiny_qwen, family.replace("-", "_"))()


def written(model, naming, form, folder, architecture="qwen_image", name="x"):
    """The model then has the values that the file stands for."""
    tensors = naming(model.state_dict())
    if form == "gguf":
        meant = write_gguf(tensors, file := folder / f"{name}.gguf", architecture)
    else:
        quantise = {"int8": qwen_originals.in_int8, "scaled fp8": qwen_originals.in_scaled_fp8}
        stored, meant = quantise[form](tensors) if form in quantise else (tensors, tensors)
        file = save(stored, folder / f"{name}.safetensors")
    load_original(model, naming, meant)
    return str(file)


def assert_loads_as(part, state):
    """Returns the classes of the layers that stay quantised."""
    model, spot = loading.build(part), loading.Spot(torch.device("cpu"), torch.float32)
    layout, formats = files.layout_of(model), set()
    loading.fill(part, model, lambda _: spot)
    loaded = model.state_dict()
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            loaded[f"{path}.weight"] = layer.packed(layer.in_features).dequantise(torch.float32)
            formats.add(layer.format.__name__)
    torch.testing.assert_close({key: loaded[key] for key in layout}, {k: state[k] for k in layout})
    return formats


def assert_stays(formats, form):
    kept = {"int8": {"Int8"}, "scaled fp8": {"ScaledFp8"}, "gguf": {"Gguf"}, "plain": set()}
    assert formats - {"Native"} == kept[form]


@pytest.mark.parametrize(
    ("family", "convert"),
    [
        ("krea", converters.convert_krea2_transformer_checkpoint_to_diffusers),
        ("qwen21", converters.convert_qwen_image21_transformer_checkpoint_to_diffusers),
        ("z-image", converters.convert_z_image_transformer_checkpoint_to_diffusers),
    ],
)
def test_the_tests_names_agree_with_diffusers_converters(family, convert):
    state = pipe_of(family).transformer.state_dict()
    assert DENOISERS[family](state).keys() != state.keys()
    torch.testing.assert_close(convert(DENOISERS[family](state)), dict(state))


def test_the_tests_vae_names_agree_with_diffusers_converter():
    """It takes only the published number of layers."""
    state = diffusers.AutoencoderKLQwenImage(base_dim=2).state_dict()
    state = {key: torch.randn_like(tensor) for key, tensor in state.items()}
    torch.testing.assert_close(converters.convert_wan_vae_to_diffusers(FLAT_VAE(state)), state)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", DENOISERS)
def test_a_lone_denoiser_has_its_values(models, tmp_path, family, form):
    stock = pipe_of(family).transformer
    file = written(stock, DENOISERS[family], form, tmp_path)
    part = describe(Selection(file, base=str(models / family))).networks["transformer"]
    assert_stays(assert_loads_as(part, stock.state_dict()), form)


def test_each_of_a_fused_int8_layers_parts_multiplies_with_its_own_scales(models, tmp_path):
    stock = pipe_of("z-image").transformer
    weights = {n: stock.layers[0].attention.get_submodule(f"to_{n}").weight.clone() for n in "qkv"}
    file = written(stock, qwen_originals.z_image, "int8", tmp_path)
    part = describe(Selection(file, base=str(models / "z-image"))).networks["transformer"]
    found, inputs = files.Weights(part, files.layout_of(stock)), torch.randn(1, 20, 48)
    for name, weight in weights.items():
        own = found[f"layers.0.attention.to_{name}.weight"]
        assert isinstance(own, Int8)
        expected = int8.product(inputs, *int8.encoded(weight, 4), None, 4)
        torch.testing.assert_close(own.linear(inputs, None), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "language", "vision", "form"),
    [
        ("krea", "model.language_model.", "model.visual.", "plain"),
        ("krea", "model.", "model.visual.", "scaled fp8"),
        ("krea", "language_model.", "visual.", "int8"),
        ("krea", "model.language_model.", None, "plain"),
        ("qwen21", "model.", "model.visual.", "int8"),
        ("qwen21", "model.", "model.visual.", "gguf"),
        ("qwen21", "model.language_model.", "model.visual.", "scaled fp8"),
        ("qwen", "model.", "visual.", "scaled fp8"),
        ("qwen", "model.language_model.", "model.visual.", "int8"),
        ("z-image", "model.", None, "int8"),
        ("z-image", "", None, "scaled fp8"),
    ],
)
def test_a_lone_text_encoder_has_its_values(
    models, tmp_path, monkeypatch, family, language, vision, form
):
    monkeypatch.setattr(loading, "_UNPACKED_ON_HOST", 100)  # so that the embedding takes several
    stock = pipe_of(family).text_encoder
    file = written(stock, lambda state: encoder(state, language, vision), form, tmp_path)
    part = describe(Selection(str(models / family), text_encoder=file)).networks["text_encoder"]
    sees = family in ("qwen", "qwen21")
    assert ("vision_config" in part.config) == sees
    state = encoder(stock.state_dict(), "language_model." if sees else "", "visual.")
    assert_stays(assert_loads_as(part, state), form)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("krea", "qwen3vl"), ("qwen21", "qwen3vl"), ("qwen", "qwen2vl"), ("z-image", "qwen3")],
)
def test_llama_cpps_text_encoder_has_its_values(models, tmp_path, family, architecture):
    stock = pipe_of(family).text_encoder
    file = written(stock, llama_cpp, "gguf", tmp_path, architecture)
    part = describe(Selection(str(models / family), text_encoder=file)).networks["text_encoder"]
    assert_stays(assert_loads_as(part, encoder(stock.state_dict(), "", None)), "gguf")


@pytest.mark.parametrize(
    ("family", "architecture", "words"),
    [
        ("krea", "qwen3", "not one for Krea 2"),
        ("z-image", "qwen3vl", "not one for Z-Image"),
        ("klein", "qwen3vl", "not one for FLUX.2 klein"),
        ("z-image", "llama", "another language model in GGUF"),
    ],
)
def test_the_same_tensors_of_another_language_model_are_refused(
    models, tmp_path, family, architecture, words
):
    file = written(tiny_qwen.qwen3(), llama_cpp, "gguf", tmp_path, architecture)
    with pytest.raises(ModelError, match=words):
        describe(Selection(str(models / family), text_encoder=file))


@pytest.mark.parametrize(
    ("family", "naming"),
    [("krea", FLAT_VAE), ("qwen", dict), ("qwen21", NESTED_VAE), ("qwen21", dict)],
    ids=["flat", "flat in diffusers' names", "nested", "nested in diffusers' names"],
)
def test_a_lone_vae_has_its_values(models, tmp_path, family, naming):
    stock = pipe_of(family).vae
    file = written(stock, naming, "plain", tmp_path)
    part = describe(Selection(str(models / family), vae=file)).networks["vae"]
    assert_loads_as(part, stock.state_dict())


def lite_union():
    config = {**tiny_qwen.z_union().config, "control_layers_places": [0]}
    return tiny_qwen.lively(50, lambda: diffusers.ZImageControlNetModel.from_config(config))


@pytest.mark.parametrize(
    ("family", "make", "form"),
    [
        ("qwen", tiny_qwen.qwen_union, "plain"),
        ("qwen", tiny_qwen.qwen_union, "int8"),
        ("z-image", functools.partial(tiny_qwen.z_union, 1), "plain"),
        ("z-image", tiny_qwen.z_union, "plain"),
        ("z-image", lite_union, "int8"),
    ],
)
def test_a_lone_controlnet_has_its_values_and_its_settings(models, tmp_path, family, make, form):
    stock = make()
    file = written(stock, dict, form, tmp_path)
    part = describe(Selection(str(models / family), (file,))).networks["controlnet"]
    assert_stays(assert_loads_as(part, stock.state_dict()), form)
    ours, theirs = (json.loads(net.to_json_string()) for net in (loading.build(part), stock))
    assert ours | {"out_channels": 0} == theirs | {"out_channels": 0}  # which no layer has


@pytest.mark.parametrize("how", ["named", "untrained", "without them"])
def test_release_2_0_of_z_images_controlnet_is_refused(tmp_path, how):
    state, entrance = tiny_qwen.z_union().state_dict(), "control_noise_refiner.0.before_proj.weight"
    name = f"Z-Image-Turbo-Fun-Controlnet-Union-2.{0 if how == 'named' else 1}.safetensors"
    if how == "untrained":
        state[entrance].zero_()
    elif how == "without them":
        state = {key: t for key, t in state.items() if not ("refiner" in key and "_proj" in key)}
    with pytest.raises(ModelError, match=r"release 2\.0 .* Use 2\.1"):
        identify_file(save(state, tmp_path / name))


def test_a_controlnet_whose_weights_are_all_zeros_is_not_taken_for_release_2_0(tmp_path):
    file = hollow.write(tmp_path / "x.sft", files.layout_of(tiny_qwen.z_union()))
    assert identify_file(file) == (("controlnet",), ("z_image",))


def changed(case):
    """So that the base's own weights would show."""
    pipe = case.make_pipe()
    for model in (pipe.transformer, pipe.text_encoder, pipe.vae):
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and any(word in name for word in ("to_q", "v_proj", "conv_out")):
                weight.mul_(-1)
    return pipe


@pytest.mark.parametrize(
    ("name", "family", "architecture", "vae"),
    [
        ("krea", "krea", "qwen3vl", FLAT_VAE),
        ("qwen21", "qwen21", "qwen3vl", NESTED_VAE),
        pytest.param("qwen", "qwen", "qwen2vl", FLAT_VAE, marks=pytest.mark.slow),
        pytest.param("z-image-union-2", "z-image", "qwen3", None, marks=pytest.mark.slow),
    ],
)
def test_lone_gguf_files_draw_the_picture_of_their_values(
    engines, tmp_path, name, family, architecture, vae
):
    case = QWEN21_TEXT if name == "qwen21" else CASES[name]
    pipe, request = changed(case), case.request
    state = vae(pipe.vae.state_dict()) if vae else originals.original_vae(pipe.vae)
    lone = {
        "model": written(pipe.transformer, DENOISERS[family], "gguf", tmp_path),
        "text_encoder": written(pipe.text_encoder, llama_cpp, "gguf", tmp_path, architecture, "te"),
        "vae": str(save(state, tmp_path / "vae.safetensors")),
    }
    if request.controls:
        net = str(save(tiny_qwen.z_union().state_dict(), tmp_path / "net.safetensors"))
        lone["controls"] = (replace(request.controls[0], controlnet=net),)
    (made,) = jobs.pictures(engines().submit(replace(request, base=request.model, **lone)))
    assert jobs.difference(made, case.stock(pipe)) <= 1 < jobs.difference(made, case.stock())


@pytest.mark.parametrize(
    ("name", "family", "holder", "vae"),
    [
        ("qwen21-edit", "qwen21", "qwen3vl_8b", NESTED_VAE),
        pytest.param("qwen-edit", "qwen", "qwen25_7b", FLAT_VAE, marks=pytest.mark.slow),
    ],
)
def test_an_all_in_one_file_edits_with_its_own_parts(engines, tmp_path, name, family, holder, vae):
    """Qwen-Image-Edit's base here is the plain model, so only the file's mark tells 2511."""
    case = CASES[name]
    pipe, stored = changed(case), {f"text_encoders.{holder}.logit_scale": torch.tensor(4.6)}
    for model, naming, prefix in (
        (pipe.transformer, DENOISERS[family], DENOISER),
        (pipe.text_encoder, encoder, f"text_encoders.{holder}.transformer."),
        (pipe.vae, vae, "vae."),
    ):
        tensors = naming(model.state_dict())
        own, meant = (tensors,) * 2 if model is pipe.vae else qwen_originals.in_scaled_fp8(tensors)
        load_original(model, naming, meant)
        stored |= under(prefix, own)
    if family == "qwen":
        stored[f"{DENOISER}__index_timestep_zero__"] = torch.zeros(0)
    file = save(stored, tmp_path / "all.safetensors")
    (made,) = jobs.pictures(engines().submit(replace(case.request, model=str(file), base=family)))
    assert jobs.difference(made, case.stock(pipe)) <= 1


def test_an_edit_is_refused_a_text_encoder_that_cannot_see(engines, tmp_path):
    file = written(tiny_qwen.qwen3_vl(), llama_cpp, "gguf", tmp_path, "qwen3vl")
    with pytest.raises(BadInput, match="has no vision tower"):
        engines().submit(replace(CASES["qwen21-edit"].request, text_encoder=file))
