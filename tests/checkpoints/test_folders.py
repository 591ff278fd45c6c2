import json
import shutil

import pytest

from shardstudio.checkpoints import Selection, resolve
from shardstudio.checkpoints.library import Library
from shardstudio.errors import ModelError
from shardstudio.settings import Settings

VAE = "vae/diffusion_pytorch_model.safetensors"


def cut_short(folder):
    (folder / VAE).write_bytes((folder / VAE).read_bytes()[:-9])


def custom_code(folder):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"transformer": ["my_code", "FluxTransformer2DModel"]})
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (cut_short, r"incomplete.* has [\d,]+ of its"),
        (
            lambda folder: next(folder.glob("transformer/*00002-of*")).unlink(),
            "00002-of.* is missing",
        ),
        (lambda folder: (folder / VAE).write_text("version https://git-lfs"), "git lfs pull"),
        (
            lambda folder: (folder / VAE).rename(folder / "vae/diffusion_pytorch_model.bin"),
            "no safetensors weights",
        ),
        (lambda folder: (folder / "vae/config.json").write_text("{"), "cannot be read as JSON"),
        (custom_code, "not in a format that can be loaded"),
    ],
)
def test_a_damaged_folder_says_what_is_wrong(models, tmp_path, damage, words):
    damage(shutil.copytree(models / "flux", tmp_path / "mine"))
    with pytest.raises(ModelError, match=words):
        resolve(Selection(str(tmp_path / "mine")))


def test_a_klein_for_another_pipeline_is_refused_and_not_listed(models, tmp_path):
    index = shutil.copytree(models / "klein", tmp_path / "kv") / "model_index.json"
    index.write_text(index.read_text().replace("Flux2KleinPipeline", "Flux2KleinKVPipeline"))
    with pytest.raises(ModelError, match="Flux2KleinKVPipeline, which is not supported"):
        resolve(Selection(str(index.parent)))
    assert "kv" not in [choice.name for choice in Library(Settings(models_dir=tmp_path)).choices]


def test_a_folder_of_klein_kv_is_refused_whatever_its_index_says(models, tmp_path):
    folder = shutil.copytree(models / "klein", tmp_path / "FLUX.2-klein-9b-kv")
    with pytest.raises(ModelError, match="taken as klein KV, by its name"):
        resolve(Selection(str(folder)))


@pytest.mark.parametrize(
    ("kind", "model", "net", "words"),
    [
        ("flux", "inpaint", "plain", "inpaint is an SDXL inpainting model, not a Flux model"),
        ("sdxl", "plain", None, "plain is a ControlNet, not an SDXL model"),
        ("flux", "flux", "vae", "vae is a VAE, not a ControlNet"),
        ("flux", "flux-lora-1.safetensors", "plain", "is a LoRA, not a Flux model"),
        ("flux", "picture.png", "plain", "not a .safetensors or .gguf file"),
        ("flux", "nowhere", "plain", "'nowhere' was not found"),
    ],
)
def test_the_wrong_kind_of_model_is_named(models, kind, model, net, words):
    with pytest.raises(ModelError, match=words):
        resolve(Selection(str(models / model), (str(models / net),) if net else (), kinds=(kind,)))


def test_the_library_lists_local_models_without_their_paths(models):
    library = Library(Settings(models_dir=models))
    assert [choice.name for choice in library.of_kind("sdxl")] == ["sdxl-base", "sdxl"]
    assert library.of_kind("sdxl-inpaint")[-1].name == "inpaint"
    loras = {file.name for file in models.glob("*-lora-*")}
    assert {choice.name for choice in library.of_kind("lora")} == loras != set()
    assert library.public_name(library.reference("flux")) == "flux"
    assert (
        library.public_name(str(models.parent / "elsewhere.safetensors")) == "elsewhere.safetensors"
    )
