"""Single files and LoRAs from the mock Hub."""

import numpy as np
import pytest
from safetensors.numpy import save

from shardstudio.checkpoints.hub import download, hub_loras
from shardstudio.checkpoints.hub.sources import cached_source, hub_files, open_source
from shardstudio.errors import ModelError, StudioError
from tests.mock_hub import forget_answers

REPO = "someone/things"
LORA = save({"layer.lora_A.weight": np.ones((4, 8), np.float32)})
SHAPES = {"layer.lora_A.weight": (4, 8)}


def test_one_file_is_fetched_on_demand_and_then_needs_no_network(hub):
    hub.repos[REPO] = {"a/b/q8.gguf": b"eight", "q4.gguf": b"four"}
    source = hub_files(REPO, ["a/b/q8.gguf"])
    assert (source.sizes, hub.downloads, cached_source(REPO)) == ({"a/b/q8.gguf": 5}, [], None)
    source.path("a/b/q8.gguf")
    forget_answers()
    hub.requests.clear()
    assert hub_files(REPO, ["a/b/q8.gguf"]) == source
    assert hub_files(REPO, ["a/b/q8.gguf"]).path("a/b/q8.gguf").read_bytes() == b"eight"
    assert cached_source(REPO).sizes == {"a/b/q8.gguf": 5}
    assert not hub.requests


def test_a_file_that_came_with_a_later_commit_leaves_the_cached_one_usable(hub):
    hub.repos[REPO] = {"q8.gguf": b"eight"}
    hub_files(REPO, ["q8.gguf"]).path("q8.gguf")
    hub.commit(REPO, {"q4.gguf": b"four"})
    forget_answers()
    hub_files(REPO, ["q4.gguf"]).path("q4.gguf")
    hub.down = True
    for file, content in hub.repos[REPO].items():
        assert hub_files(REPO, [file]).path(file).read_bytes() == content


def test_several_files_share_a_folder_and_a_missing_one_is_named(hub):
    hub.repos[REPO] = {"a.json": b"{}", "b.json": b"[]", "model.safetensors": LORA}
    source = hub_files(REPO, ["a.json", "b.json"])
    assert list(source.sizes) == ["a.json", "b.json"]
    assert source.path("a.json").parent == source.path("b.json").parent
    with pytest.raises(ModelError, match=r"has no file c\.json"):
        hub_files(REPO, ["a.json", "c.json"])


@pytest.mark.parametrize("name", ["x.sft", "x.GGUF", "x.SafeTensors"])
def test_a_missing_file_is_not_taken_for_a_hub_id(hub, name):
    with pytest.raises(ModelError, match=f"'{name}' was not found"):
        open_source(f"models/{name}")
    assert not hub.requests


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("owner/name", True),
        ("owner/name-v1.5", True),
        ("owner/name/sub/my file.safetensors", True),
        ("loras/x.safetensors", False),
        ("loras/x.ckpt", False),
        ("here/name", False),
        ("here/sub/x.safetensors", False),
        ("owner/name/../x.safetensors", False),
        ("owner/name/sub", False),
        ("/owner/name/x.safetensors", False),
        ("~/name/x.safetensors", False),
        ("name", False),
    ],
)
def test_what_may_be_a_path_is_no_hub_id(reference, expected, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    assert hub_loras.is_hub_id(reference) is expected


@pytest.mark.parametrize(
    ("reference", "folder"), [(REPO, ""), (f"{REPO}/v2/adapter_model.safetensors", "v2/")]
)
def test_a_lora_is_read_before_its_download_and_then_works_offline(hub, reference, folder):
    files = {f"{folder}adapter_model.safetensors": LORA, f"{folder}adapter_config.json": b"{}"}
    hub.repos[REPO] = files | {"other.safetensors": b"x"}
    assert hub_loras.lora_shapes(reference) == SHAPES
    asked = len(hub.requests)
    hub_loras.lora_shapes(reference)
    assert hub_loras.missing_bytes(reference) == len(LORA) + 2
    assert (hub.downloads, len(hub.requests)) == ([], asked)
    path = hub_loras.fetched(reference)
    assert path.read_bytes() == LORA
    assert path.with_name("adapter_config.json").read_bytes() == b"{}"
    hub.down = True
    forget_answers()
    assert hub_loras.lora_shapes(reference) == SHAPES
    assert (hub_loras.missing_bytes(reference), hub_loras.fetched(reference)) == (0, path)


def test_several_loras_are_listed_even_when_one_is_cached(hub):
    hub.repos[REPO] = {f"style{index}.safetensors": LORA + bytes(index) for index in range(7)}
    hub_loras.fetched(f"{REPO}/style0.safetensors")
    with pytest.raises(ModelError, match=rf"style4\S+ and 2 more.*{REPO}/style0\.safetensors"):
        hub_loras.lora_shapes(REPO)


@pytest.mark.parametrize(
    ("files", "reference", "reason"),
    [
        ({"a.bin": b"x"}, REPO, r"has no \.safetensors file"),
        ({"a.safetensors": b"<html>" * 9}, REPO, "no readable safetensors header"),
        ({"a.safetensors": LORA}, f"{REPO}/b.safetensors", r"no file b\.safetensors; it has a\."),
    ],
)
def test_a_wrong_lora_is_refused_without_a_download(hub, files, reference, reason):
    hub.repos[REPO] = files
    with pytest.raises(ModelError, match=reason):
        hub_loras.lora_shapes(reference)
    assert not hub.downloads


def test_a_lora_needs_room_on_the_disk(hub, monkeypatch):
    hub.repos[REPO] = {"a.safetensors": LORA}
    monkeypatch.setattr(download, "free_disk_bytes", lambda: len(LORA) - 1)
    with pytest.raises(StudioError, match="Free some space"):
        hub_loras.fetched(REPO)
    assert not hub.downloads
