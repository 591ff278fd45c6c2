"""What the families that read Qwen's language models fetch from the Hub."""

import json
from dataclasses import replace

import pytest
from huggingface_hub import hf_hub_download

from shardstudio.checkpoints import Selection, catalog, describe, resolve
from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.checkpoints.hub.download import download, missing_bytes
from shardstudio.families import family_of
from shardstudio.runtime.weights import loading
from tests import jobs, tiny_qwen
from tests.checkpoints import hollow, originals, qwen_originals
from tests.checkpoints.originals import DENOISER, save, under
from tests.mock_hub import forget_answers
from tests.pipelines.qwen_cases import CASES


def fetched(selection):
    stack = resolve(selection)
    download(stack.parts, lambda done, total: None)
    return stack


def test_a_model_with_a_processor_downloads_and_then_needs_no_connection(hub, models):
    repo = CATALOG["qwen-image-2.1"].repo
    held = hub.add(repo, models / "qwen21")
    wanted = {f"{repo}/{file}" for file in held if "generation_config" not in file}
    held["assets/teaser.png"] = b"x"
    for hub.down in (False, True):
        forget_answers()
        processor = loading.helper(fetched(Selection("qwen-image-2.1")).helpers["processor"])
        assert processor.encode("a cat") == tiny_qwen.tokenizer().encode("a cat")
    assert set(hub.downloads) == wanted


@pytest.mark.slow
def test_z_images_union_is_one_file_of_its_repository(engines, hub, tmp_path, monkeypatch):
    """Until its file is here, it has the catalog's architecture."""
    case, wanted = CASES["z-image-union-2"], CATALOG["z-image-union"].files["controlnet"]
    net = tiny_qwen.z_union()
    monkeypatch.setitem(catalog.architectures(), "z-image-union", json.loads(net.to_json_string()))
    content = save(net.state_dict(), tmp_path / "net.safetensors").read_bytes()
    hub.repos[wanted.repo] = {wanted.file: content, "Tile-2.1.safetensors": b"x"}
    controls = (replace(case.request.controls[0], controlnet="z-image-union"),)
    for hub.down in (False, True):
        forget_answers()
        engine = engines()
        (made,) = jobs.pictures(engine.submit(replace(case.request, controls=controls)))
        engine.close()
        assert jobs.difference(made, case.stock()) <= 1
    assert hub.downloads == [f"{wanted.repo}/{wanted.file}"]


def test_lone_files_fetch_only_an_open_tokenizer(hub, tmp_path):
    """It has the published one's class and files, and its own chat template."""
    pipe, template = tiny_qwen.z_image(), "{{ messages[0].content }}!"
    tensors = under(DENOISER, qwen_originals.z_image(pipe.transformer.state_dict()))
    tensors |= under("text_encoders.qwen3_4b.transformer.model.", pipe.text_encoder.state_dict())
    tensors |= under("vae.", originals.original_vae(pipe.vae))
    file = save(tensors, tmp_path / "all.safetensors")
    repo = family_of("z-image").open_tokenizers["tokenizer"].source
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "!": 3}, "merges": [["a", "b"]]}
    hub.repos[repo] = {
        "tokenizer.json": json.dumps({"model": model, "added_tokens": []}).encode(),
        "tokenizer_config.json": json.dumps({"chat_template": template}).encode(),
        "model.safetensors": b"x",
    }
    stack = fetched(Selection(str(file)))
    tokenizer = loading.helper(stack.helpers["tokenizer"])
    text = tokenizer.apply_chat_template([{"role": "user", "content": "aba"}], tokenize=False)
    assert tokenizer.encode(text) == [2, 0, 3]
    assert sorted(hub.downloads) == [f"{repo}/tokenizer.json", f"{repo}/tokenizer_config.json"]


def test_z_image_turbos_download_counts_its_transformer_in_float32(hub, tmp_path):
    def missing():
        counts = {"transformer": 1000, "text_encoder": 100, "vae": 10}
        return missing_bytes(describe(Selection("z-image-turbo")), counts).total()

    assert missing() == 4220
    repo, shard = CATALOG["z-image-turbo"].repo, "transformer/model-00001-of-00002.safetensors"
    content = hollow.write(tmp_path / "x.sft", {"a": (1200,)}).read_bytes()
    hub.repos[repo] = {"transformer/config.json": b"{}", shard: content}
    for file in hub.repos[repo]:
        hf_hub_download(repo, file)
    assert missing() == 4220 - len(content)
