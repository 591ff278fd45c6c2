"""The command ``models``."""

import json
import shutil

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from shardstudio.settings import ASSETS


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ASSETS / "demo/flux", tmp_path / "mine")
    shutil.copytree(ASSETS / "demo/controlnet", tmp_path / "net")
    shutil.copytree(ASSETS / "demo/flux", tmp_path / "gaps")
    [file] = (tmp_path / "gaps/transformer").glob("*.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    del weights["proj_out.weight"]
    save_file(weights, file)
    (tmp_path / "cut.safetensors").write_bytes(file.read_bytes()[:100])
    return tmp_path


def listed(cli, *flags):
    code, output, _ = cli("models", "--json", "--virtual-gpus", 2, *flags)
    assert code == 0
    return {key: {e["name"]: e for e in entries} for key, entries in json.loads(output).items()}


def test_each_model_has_its_tasks_or_the_reason_why_it_cannot_be_used(cli, folder):
    found = listed(cli, "--models-dir", folder)
    models, reasons = found["models"], {n: e["reason"] for n, e in found["unusable"].items()}
    assert models["mine"]["tasks"] == ["draw", "inpaint", "upscale"]
    assert (models["mine"]["download_bytes"], models["mine"]["default_for"]) == (0, [])
    assert models["klein-4b"]["default_for"] == ["edit"]
    assert round(models["sdxl-base"]["download_bytes"] / 1e9, 1) == 6.9  # without its ControlNet
    assert models["qwen-image-edit-2511"]["tasks"] == ["edit"]
    assert found["parts"]["net"]["kinds"] == ["controlnet"]
    assert "there is no token" in reasons["flux-dev"]
    assert "proj_out.weight" in reasons["gaps"]
    assert "cut.safetensors" in reasons["cut.safetensors"]
    assert not reasons.keys() & {*models, *found["parts"]}


def test_a_token_opens_the_gated_models(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secretsecret")
    found = listed(cli)
    assert found["models"]["flux-dev"]["default_for"] == ["draw", "upscale"]
    assert found["unusable"] == {}


def test_offline_only_what_is_on_the_disk_can_be_used(cli, folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    found = listed(cli, "--models-dir", folder)
    assert ([*found["models"]], [*found["parts"]]) == (["mine"], ["net"])
    for name in ("sdxl-base", "sdxl-union"):
        assert "nothing can be downloaded" in found["unusable"][name]["reason"]


@pytest.mark.posix
def test_the_table_keeps_a_files_name_from_acting_on_the_terminal(cli, tmp_path):
    (tmp_path / "a\x1b[2J.safetensors").write_bytes(b"text")
    code, output, _ = cli("models", "--demo", "--virtual-gpus", 2, "--models-dir", tmp_path)
    usable, _, rest = output.partition("Cannot be used:")
    assert (code, "\x1b" in output) == (0, False)
    assert ["demo-edit", "edit", "(default)", "none", "Apache-2.0"] in map(
        str.split, usable.splitlines()
    )
    assert "a?[2J.safetensors" in rest
    assert "flux-dev," in rest
