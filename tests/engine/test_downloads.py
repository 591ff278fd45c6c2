"""What is said of a model that is not here, before the first job and when that fails."""

import pytest
from huggingface_hub import constants

from app import catalog
from app.checkpoints import Selection, download, resolve, single_files
from app.engine import downloads, plans, profiles
from app.engine.resolve import Resolver
from app.errors import StudioError
from app.families import family_of
from app.planning import named_host
from app.settings import Hardware, Settings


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
