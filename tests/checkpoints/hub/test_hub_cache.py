"""What is cached is used: after upstream commits, and whichever variant it is."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from shardstudio.checkpoints import Part, Selection, describe, resolve
from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.checkpoints.files.variants import weight_files
from shardstudio.checkpoints.hub import download, hub_cache
from shardstudio.checkpoints.hub.sources import open_source
from shardstudio.errors import StudioError
from tests.mock_hub import COMMIT, forget_answers

REPO = CATALOG["sdxl-inpaint"].repo
UNET = "unet/diffusion_pytorch_model.safetensors"


def weights(value, size=4):
    return save({"weight": np.full(size, value, np.float32)})


def fetch(parts):
    download.download(parts, lambda *_: None)


def restarted():
    forget_answers()
    return resolve(Selection(REPO))


def offline_unet():
    """As another program finds it."""
    return Path(huggingface_hub.hf_hub_download(REPO, UNET, local_files_only=True)).read_bytes()


def fetched_weights(hub):
    return [file for file in hub.downloads if file.endswith(".safetensors")]


@pytest.fixture
def cached(hub, models):
    hub.add(REPO, models / "inpaint")
    fetch((stack := restarted()).parts)
    hub.downloads.clear()
    return stack


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("changed", ["README.md", UNET])
def test_a_cached_model_outlives_an_upstream_commit(hub, cached, changed, squash, monkeypatch):
    before = offline_unet()
    hub.commit(REPO, {changed: weights(1)}, squash=squash)
    monkeypatch.setattr(download, "free_disk_bytes", lambda: 0)
    for hub.down in (False, True):
        stack = restarted()
        fetch(stack.parts)
        assert download.download_bytes(stack, {}) == 0
        assert stack.networks["unet"].source.path(UNET).read_bytes() == before == offline_unet()
    assert not fetched_weights(hub)


def test_a_loaded_model_is_the_same_after_a_commit_and_offline(hub, cached):
    hub.commit(REPO, {"README.md": b"new"})
    assert restarted() == cached
    hub.down = True
    assert restarted() == cached


def test_a_cached_model_outlives_its_repository(hub, cached):
    del hub.repos[REPO]
    assert restarted() == cached


@pytest.mark.parametrize("down", [False, True])
def test_a_ref_that_another_program_moved_stays_and_the_model_is_still_used(hub, cached, down):
    listed = describe(Selection("sdxl-inpaint"))
    parameters = dict.fromkeys(listed.networks, 10**9)
    expected_bytes, before = download.download_bytes(listed, parameters), offline_unet()
    latest = hub.commit(REPO, {"README.md": b"new"})
    huggingface_hub.hf_hub_download(REPO, "model_index.json")
    with pytest.raises(FileNotFoundError):
        offline_unet()
    assert download.download_bytes(listed, parameters) == expected_bytes
    hub.down = down
    stack = restarted()
    assert stack == cached
    fetch(stack.parts)
    assert stack.networks["unet"].source.path(UNET).read_bytes() == before
    assert (hub_cache.repo_folder(REPO) / "refs" / "main").read_text() == latest


def test_a_download_leaves_the_ref_of_another_program(hub, models):
    hub.add(REPO, models / "inpaint")
    huggingface_hub.hf_hub_download(REPO, "model_index.json")
    latest = hub.commit(REPO, {UNET: weights(1)})
    fetch(restarted().parts)
    assert restarted().networks["unet"].source.commit == latest
    assert (hub_cache.repo_folder(REPO) / "refs" / "main").read_text() == COMMIT


def test_new_weights_are_taken_once_the_owner_has_fetched_them(hub, cached):
    hub.commit(REPO, {UNET: weights(1)})
    for file in hub.repos[REPO]:
        huggingface_hub.hf_hub_download(REPO, file)
    stack = resolve(Selection(REPO))
    assert stack != cached
    assert stack.networks["unet"].source.path(UNET).read_bytes() == weights(1) == offline_unet()


@pytest.mark.parametrize(
    "other",
    ["whole.safetensors", UNET.replace(".", ".fp16."), f"vae_1_0/{Path(UNET).name}", "flow.json"],
)
def test_an_upgrade_stays_though_the_old_snapshot_has_more_files(hub, cached, other):
    needed = [*hub.repos[REPO]]
    extra = hub_cache.repo_folder(REPO) / "snapshots" / COMMIT / other
    extra.parent.mkdir(exist_ok=True)
    extra.write_bytes(weights(2))
    hub.commit(REPO, {UNET: weights(1)})
    for file in needed:
        huggingface_hub.hf_hub_download(REPO, file)
    assert restarted().networks["unet"].source.path(UNET).read_bytes() == weights(1)
    assert offline_unet() == weights(1)


def test_a_snapshot_misses_a_shard_or_an_index_of_its_own_variant():
    snapshot = hub_cache.Snapshot(Path(), {"model.fp16-00001-of-00002.safetensors": 1})
    assert snapshot.misses("model.fp16-00002-of-00002.safetensors")
    assert snapshot.misses("model.safetensors.index.fp16.json")
    assert not snapshot.misses("model.safetensors.index.json")


def test_a_model_that_was_only_planned_comes_from_the_latest_commit(hub, models):
    hub.add(REPO, models / "inpaint")
    restarted()
    hub.commit(REPO, {UNET: weights(1)})
    fetch(restarted().parts)
    assert offline_unet() == weights(1)


def test_a_broken_download_is_finished_from_the_commit_that_it_began_with(hub, models):
    files = hub.add(REPO, models / "inpaint")
    hub.refused.add(UNET)
    with pytest.raises(StudioError, match="HTTP 400"):
        fetch(restarted().parts)
    hub.refused.clear()
    hub.commit(REPO, {UNET: weights(1)})
    fetch(restarted().parts)
    assert offline_unet() == files[UNET]


def test_a_failed_download_from_a_new_commit_leaves_the_ref(hub, models):
    hub.add(REPO, models / "inpaint")
    fetch(restarted().helpers.values())
    hub.commit(REPO, {"unet/config.json": b"{}"})
    hub.refused.add("unet/config.json")
    with pytest.raises(StudioError, match="HTTP 400"):
        restarted()
    assert (hub_cache.repo_folder(REPO) / "refs" / "main").read_text() == COMMIT


@pytest.mark.skipif(constants.HF_HUB_DISABLE_SYMLINKS, reason="without links no blob is kept")
def test_files_whose_content_is_cached_are_not_missing(hub, cached):
    shutil.rmtree(hub_cache.repo_folder(REPO) / "snapshots")
    hub.commit(REPO, {"README.md": b"new"})
    assert not download.missing_files(restarted().parts)
    assert not hub.downloads


def test_the_snapshot_of_another_branch_is_not_taken(hub, cached):
    refs = hub_cache.repo_folder(REPO) / "refs"
    (refs / "main").rename(refs / "experiment")
    latest = hub.commit(REPO, {UNET: weights(1)})
    assert restarted().networks["unet"].source.commit == latest


def variant(name, value, size=4):
    """An index and its two shards."""
    shards = {f"model{name}-{n}.safetensors": weights(value + n, size) for n in (1, 2)}
    index = json.dumps({"weight_map": {shard: shard for shard in shards}})
    return {f"model.safetensors.index{name}.json": index.encode(), **shards}


VARIANTS = {"": variant("", 0, 8), ".fp16": variant(".fp16", 10), ".bf16": variant(".bf16", 20)}


def chosen(hub, held, prefer_half, down=False):
    hub.repos[REPO] = {"config.json": b"{}"}
    for files in VARIANTS.values():
        hub.repos[REPO] |= files
    fetch([Part("", source=open_source(REPO), files=("config.json", *held))])
    hub.down = down
    forget_answers()
    return list(weight_files(open_source(REPO), "", prefer_half))


@pytest.mark.parametrize("prefer_half", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_cached_variant_is_used(hub, name, prefer_half):
    assert chosen(hub, VARIANTS[name], prefer_half) == [*VARIANTS[name]][1:]


@pytest.mark.parametrize(("prefer_half", "name"), [(False, ""), (True, ".fp16")])
def test_precision_decides_between_cached_variants(hub, prefer_half, name):
    assert chosen(hub, VARIANTS[""] | VARIANTS[".fp16"], prefer_half) == [*VARIANTS[name]][1:]


@pytest.mark.parametrize("down", [False, True])
def test_a_whole_variant_is_preferred_to_half_of_one(hub, down):
    held = [*VARIANTS[""], *[*VARIANTS[".fp16"]][:2]]
    assert chosen(hub, held, True, down) == [*VARIANTS[""]][1:]


def test_a_variant_that_was_begun_is_finished(hub):
    assert chosen(hub, [*VARIANTS[".bf16"]][:2], True) == [*VARIANTS[".bf16"]][1:]


def test_an_index_alone_does_not_choose_the_variant(hub):
    assert chosen(hub, [*VARIANTS[".fp16"]][:1], False) == [*VARIANTS[""]][1:]
