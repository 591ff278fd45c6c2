"""What is said of a model that is not here, before the first job and when that fails."""

import json

import pytest
from huggingface_hub import constants

from shardstudio.checkpoints import Selection, catalog, describe, resolve
from shardstudio.checkpoints.files import single_files
from shardstudio.checkpoints.hub import download
from shardstudio.engine import plans
from shardstudio.engine.fleet import profiles
from shardstudio.engine.intake import downloads
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import ModelError, StudioError
from shardstudio.families import family_of
from shardstudio.planning import named_host
from shardstudio.settings import Hardware, Settings
from tests.checkpoints import hollow


@pytest.fixture(autouse=True)
def _roomy_disk(hub, monkeypatch):
    monkeypatch.setattr(downloads, "free_disk_bytes", lambda: 10**12)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def download_for(task="flux", offered=catalog.CATALOG, **values):
    subject = plans.subject(Resolver(Settings()), task, values, typical=True)
    planner = profiles.planner(subject.stack, subject.work, named_host("2x3090", None), Hardware())
    return downloads.download_for(subject, planner, offered)


def test_a_first_start_without_a_token_names_the_sizes_the_gate_and_another_model(hub):
    said = download_for()
    assert "FLUX.1-dev (33.7 GB) and Union-Pro-2.0 (4.3 GB)" in said.text
    assert "FLUX.1-dev is gated, and there is no token" in said.text
    assert (said.is_blocked, said.instead.name) == (True, "flux-dev-q8")
    assert not download_for(model=said.instead.name).is_blocked
    assert download_for("edit", model="flux-kontext").instead.name == "klein-4b"
    assert download_for(offered=["flux-dev"]).instead is None
    assert not hub.requests


def test_with_a_token_only_the_disk_can_stand_in_the_way(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    said = download_for()
    assert ("must have accepted" in said.text, said.is_blocked, said.instead) == (True, False, None)
    monkeypatch.setattr(downloads, "free_disk_bytes", lambda: 10**9)
    assert "The disk has only 1.0 GB free" in download_for().text


def test_nothing_is_said_of_a_model_that_is_here():
    assert download_for("inpaint", model="demo-inpaint") is None


@pytest.mark.usefixtures("offline")
def test_offline_mode_is_named_beforehand_and_when_the_job_fails():
    said = download_for("inpaint")
    assert ("HF_HUB_OFFLINE is set" in said.text, said.is_blocked) == (True, True)
    with pytest.raises(StudioError, match=r"not all on this disk. HF_HUB_OFFLINE is set") as raised:
        resolve(Selection("sdxl-inpaint"))
    assert "HF_TOKEN" not in str(raised.value)


def test_a_tokenizer_that_is_all_that_is_missing_is_named(hub, monkeypatch):
    def helpers(offline):
        configs = {"transformer": {"guidance_embeds": True}}
        return single_files.open_helpers(family_of("flux"), configs, "flux-dev", offline)

    monkeypatch.setattr(downloads, "missing_bytes", lambda *_: download.Counter())
    assert download_for(model="flux-dev-q4").text.startswith("Only T5's tokenizer is not on")
    hub.down = True
    with pytest.raises(StudioError, match=r"^T5's tokenizer is missing.* google-t5/t5-small"):
        helpers(offline=False)
    hub.down = False
    hub.repos["google-t5/t5-small"] = {"tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
    download.download(helpers(offline=False).values(), lambda *_: None)
    assert download_for(model="flux-dev-q4") is None


def klein_files(folder, size):
    architectures = {"model": size, "text_encoder": f"{size}-qwen3", "vae": "flux2-vae"}
    return {
        name: str(hollow.write(folder / f"{name}.sft", hollow.original(architecture)))
        for name, architecture in architectures.items()
    }


def test_kleins_files_lack_only_the_tokenizer_and_settings_of_their_base(hub, models, tmp_path):
    files = klein_files(tmp_path, "klein-4b")
    said, selection = download_for(**files), Selection(**files)
    assert said.text.startswith("Only the tokenizer of FLUX.2 klein 4B with its settings is not")
    assert (said.is_blocked, download.download_bytes(describe(selection), {}) > 0) == (False, True)
    hub.down = True
    with pytest.raises(StudioError, match=r"^model.sft lacks only a tokenizer and settings"):
        resolve(selection)
    hub.down, base = False, models / "klein"
    hub.repos[catalog.CATALOG["klein-4b"].repo] = {
        file.relative_to(base).as_posix(): file.read_bytes() for file in base.rglob("*.*")
    } | {"transformer/config.json": json.dumps(catalog.architectures()["klein-4b"]).encode()}
    download.download(resolve(selection).parts, lambda *_: None)
    assert download_for(**files) is None


def test_the_tokenizer_of_klein_9b_is_gated(tmp_path):
    said = download_for(**klein_files(tmp_path, "klein-9b"))
    assert ("klein 9B is gated, and there is no token" in said.text, said.is_blocked) == (
        True,
        True,
    )


@pytest.mark.usefixtures("offline")
def test_a_plan_counts_its_depth_model(cli, models):
    plan = "plan", "flux", "--demo", "--assume-gpus", "3090", "--preprocess"
    code, output, errors = cli(*plan, "depth")
    assert (code, "Download: 99.0 MB" in output) == (0, True)
    assert "Depth Anything V2 Small (99.0 MB). HF_HUB_OFFLINE is set" in errors
    assert json.loads(cli(*plan, "depth", "--json")[1])["download_bytes"] == 99_000_000
    for wrong in ("/no/such/model", models / "vae", "flux-dev"):
        assert cli(*plan, "depth", "--depth-model", wrong)[0] == 2
    assert cli(*plan, "canny", "--depth-model", "/no/such/model")[0] == 0


@pytest.mark.usefixtures("offline")
def test_so_does_an_engines_plan_which_may_name_another(engines):
    engine, values = engines(), {"model": "flux", "controls": [{"controlnet": "plain"}]}

    def download_bytes(preprocess, **options):
        values["controls"][0]["preprocess"] = preprocess
        planner = engine.planner(engine.subject("flux", values, True, **options), engine.hardware)
        return plans.as_json(planner, plans.outcome(planner))["download_bytes"]

    assert (download_bytes("depth"), download_bytes("canny")) == (99_000_000, 0)
    with pytest.raises(ModelError, match="'model' was not found"):
        download_bytes("depth", map_models={"depth": "/no/such/model"})


@pytest.mark.usefixtures("offline")
def test_a_needless_base_must_exist_but_may_be_of_any_kind(cli, models):
    plan = "plan", "inpaint", "--demo", "--assume-gpus", "3090", "--base"
    code, _, errors = cli(*plan, "/no/such/base")
    assert (code, "'base' was not found" in errors) == (2, True)
    for base in ("flux-dev", models / "klein", "someone/not-cached", "as-a-picture-names-it"):
        code, _, errors = cli(*plan, base)
        assert (code, "--base has no effect" in errors) == (0, True)
