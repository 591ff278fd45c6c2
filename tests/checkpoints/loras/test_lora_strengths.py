"""Each update is as strong as its trainer ran it."""

import json

import peft
import pytest
import torch

from shardstudio.checkpoints.loras.keys import updates_in
from shardstudio.errors import BadInput
from shardstudio.runtime.loras.file import LoraFile
from shardstudio.runtime.loras.layers import Region
from tests.checkpoints.originals import save

WIDTH = 8
QKV, LINEAR1 = "lora_unet_double_blocks_0_img_attn_qkv", "lora_unet_single_blocks_0_linear1"
PROJ = "lora_unet_double_blocks_0_img_attn_proj"


def changes(path):
    """By layer, what is added to its weight."""
    file, found = LoraFile(path), {}
    for update in updates_in(file.shapes)[0]:
        delta = file.delta(update, Region(*([range(n)] for n in update.shape)), torch.Tensor.float)
        found[update.unwrapped_name] = delta.scale * delta.matrix()
    return found


def pair(name, alpha, rank=4, up=None):
    up = torch.randn(WIDTH, rank) if up is None else up
    own = {"lora_down.weight": torch.randn(up.shape[1], WIDTH), "lora_up.weight": up}
    return {f"{name}.{end}": t for end, t in (own | {"alpha": torch.tensor(alpha)}).items()}


def scales(tmp_path, tensors, arguments=None, **notes):
    notes |= {"ss_network_args": json.dumps(arguments)} if arguments else {}
    file = LoraFile(save(tensors, tmp_path / "x.safetensors", notes or None))
    return {update.name: file.scale(update) for update in updates_in(file.shapes)[0]}


def test_kohya_takes_an_alpha_of_0_as_the_rank(tmp_path):
    assert scales(tmp_path, pair("a", 0.0) | pair("b", 1.0)) == {"a": 1, "b": 0.25}


def joined(name, rows, alpha):
    return pair(name, alpha, up=torch.block_diag(*(torch.randn(n, 4) for n in rows)))


def test_kohyas_split_qkv_keeps_the_rank_of_each_joined_layer(tmp_path):
    split = joined(QKV, [8] * 3, 2.0) | joined(LINEAR1, [8, 8, 8, 32], 2.0)
    arguments, as_trained = {"split_qkv": "True"}, {QKV: 0.5, LINEAR1: 0.5}
    assert scales(tmp_path, split, arguments, ss_network_alpha="2") == as_trained
    # Without its notes, the other layers tell.
    assert scales(tmp_path, split | pair(PROJ, 2.0)) == as_trained | {PROJ: 0.5}
    converted = joined(QKV, [8] * 3, 6.0) | pair(PROJ, 2.0)
    assert scales(tmp_path, converted, arguments, ss_network_alpha="2")[QKV] == 0.5
    resized = pair(QKV, 2.0, up=torch.randn(24, 12)) | pair(PROJ, 2.0)
    assert scales(tmp_path, resized, arguments, ss_network_alpha="2")[QKV] == 2 / 12


@pytest.mark.parametrize("saved", [3.0, 12.0], ids=["as typed", "with the root in it"])
def test_lycoris_rs_lora_divides_by_the_root_once(tmp_path, saved):
    notes = {"ss_network_alpha": "3.0", "ss_network_dim": "16"}
    whole = {"k.lokr_w1": torch.ones(2, 2), "k.lokr_w2": torch.ones(4, 4)}
    tensors = pair("a", saved, rank=16) | whole | {"k.alpha": torch.tensor(16 * saved / 3)}
    assert scales(tmp_path, tensors, {"rs_lora": "True"}, **notes) == {"a": 0.75, "k": 4}
    assert scales(tmp_path, tensors, {"rs_lora": "False"}, **notes) == {"a": saved / 16, "k": 1}


PATTERNS = {
    "alpha_pattern": {r"blocks\.0\.to_[qk]": 5, "to_q": 11, "^to_v": 13},
    "rank_pattern": {"to_k": 3},
    "target_modules": ["to_q", "to_k", "to_v"],
}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=7, **PATTERNS),
        peft.LoraConfig(r=2, lora_alpha=7, use_rslora=True, **PATTERNS),
        peft.LoHaConfig(r=2, alpha=7, **PATTERNS),
        peft.LoKrConfig(r=1, alpha=7, **PATTERNS),
        peft.LoKrConfig(r=6, alpha=7, **PATTERNS),
    ],
    ids=["lora", "rslora", "loha", "lokr", "lokr of whole matrices"],
)
def test_pefts_files_change_each_weight_as_peft_does(tmp_path, config):
    def block():
        return torch.nn.ModuleDict({f"to_{n}": torch.nn.Linear(16, 16) for n in "qkv"})

    model = block()
    model["blocks"] = torch.nn.ModuleList([block(), block()])
    adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        parameter.data.normal_()
    adapted.save_pretrained(tmp_path)
    found = changes(tmp_path / "adapter_model.safetensors")
    assert len(found) == 9
    for name, change in found.items():
        torch.testing.assert_close(change, model.get_submodule(name).get_delta_weight("default"))


def test_diffusers_notes_hold_for_their_own_component(tmp_path):
    layers = "transformer._orig_mod.a.to_q", "diffusion_model.b", "text_encoder.c"
    tensors = {f"{n}.lora_A.weight": torch.ones(4, 8) for n in layers}
    tensors |= {f"{n}.lora_B.weight": torch.ones(8, 4) for n in layers}
    notes = {"transformer.lora_alpha": 8, "transformer.alpha_pattern": {"^a.to_q": 2}}
    found = scales(tmp_path, tensors, lora_adapter_metadata=json.dumps(notes))
    assert [found[name] for name in layers] == [0.5, 2, 1]


@pytest.mark.parametrize(
    ("alpha", "settings", "words"),
    [
        (float("nan"), {}, "cannot be read"),
        ([1.0, 2.0], {}, "cannot be read"),
        (None, {"lora_alpha": "much"}, "cannot be read"),
        (None, {"alpha_pattern": {"(": 1}}, "cannot be read"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "suits only the model that its training"),
    ],
)
def test_a_strength_that_cannot_be_known_refuses_the_file(tmp_path, alpha, settings, words):
    tensors = {k: v for k, v in pair("a", alpha or 0).items() if alpha or k != "a.alpha"}
    with pytest.raises(BadInput, match=words):
        scales(tmp_path, tensors, lora_adapter_metadata=json.dumps(settings))
