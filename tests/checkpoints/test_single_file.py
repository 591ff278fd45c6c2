"""Single files are written here by inverting diffusers' own converters."""

import itertools
from dataclasses import replace

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from app.families.sdxl import PREFIXES
from app.worker.families import flux_names
from tests import jobs, tiny
from tests.pipelines.cases import CASES


def original_flux(state):
    """Black Forest Labs' layout of a diffusers state dict."""
    names = {old: [new] for old, new in flux_names._FLUX_ROOT.items()}
    for old_list, new_list in flux_names._FLUX_LISTS.items():
        for old, new in flux_names._FLUX_BLOCK.items():
            if old.startswith(("img", "txt")) == (old_list == "double_blocks"):
                for i in range(4):
                    names[f"{old_list}.{i}.{old}"] = [f"{new_list}.{i}.{n}" for n in new.split()]
    original = {}
    for kind in ("weight", "bias"):
        original[f"final_layer.adaLN_modulation.1.{kind}"] = torch.cat(
            state[f"norm_out.linear.{kind}"].chunk(2)[::-1]
        )
        for old, new in names.items():
            if f"{new[0]}.{kind}" in state:
                suffix = "scale" if old.endswith("_norm") else kind
                original[f"{old}.{suffix}"] = torch.cat([state[f"{n}.{kind}"] for n in new])
    return original


def test_flux_names_agree_with_diffusers_converter():
    """It takes only the real width, which single columns of weights can have cheaply."""
    state = tiny.flux_parts()["transformer"].state_dict()
    original = original_flux({key: torch.randn(len(value) * 96, 1) for key, value in state.items()})
    ours = dict(flux_names.flux_from_original(original))
    theirs = converters.convert_flux_transformer_checkpoint_to_diffusers(dict(original))
    assert ours.keys() == theirs.keys() == state.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in state)


@pytest.mark.parametrize(("prefix", "strategy"), [("", "stages"), (PREFIXES["unet"], "tensor")])
def test_a_single_file_flux_transformer(engines, tmp_path, prefix, strategy):
    pipe = tiny.flux()
    pipe.transformer.proj_out.weight.mul_(-1)  # so that the base's own weights would show
    save_file(
        {prefix + k: v for k, v in original_flux(pipe.transformer.state_dict()).items()},
        tmp_path / "f.safetensors",
    )
    request = jobs.flux(model=str(tmp_path / "f.safetensors"), base="flux")
    assert (
        jobs.difference(
            jobs.pictures(engines(strategy=strategy).submit(request))[0], jobs.stock(pipe)
        )
        <= 1
    )


def original_klein(state):
    names = {
        "img_in": ["x_embedder"],
        "txt_in": ["context_embedder"],
        "time_in.in_layer": ["time_guidance_embed.timestep_embedder.linear_1"],
        "time_in.out_layer": ["time_guidance_embed.timestep_embedder.linear_2"],
        "final_layer.linear": ["proj_out"],
    }
    for name in (
        "double_stream_modulation_img",
        "double_stream_modulation_txt",
        "single_stream_modulation",
    ):
        names[f"{name}.lin"] = [f"{name}.linear"]
    double = {old: new for old, new in flux_names._FLUX_BLOCK.items() if "_attn." in old}
    for side, layer in (("img", "ff"), ("txt", "ff_context")):
        double |= {f"{side}_mlp.0": f"{layer}.linear_in", f"{side}_mlp.2": f"{layer}.linear_out"}
    single = {old: new for old, new in flux_names._FLUX_BLOCK.items() if old.startswith("norm.")}
    single |= {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
    for old_list, layers, count in (("double_blocks", double, 2), ("single_blocks", single, 3)):
        new_list = flux_names._FLUX_LISTS[old_list]
        for i, (old, new) in itertools.product(range(count), layers.items()):
            names[f"{old_list}.{i}.{old}"] = [f"{new_list}.{i}.{n}" for n in new.split()]
    last = torch.cat(state["norm_out.linear.weight"].chunk(2)[::-1])
    return {"final_layer.adaLN_modulation.1.weight": last} | {
        f"{old}.{'scale' if old.endswith('_norm') else 'weight'}": torch.cat(
            [state[f"{n}.weight"] for n in new]
        )
        for old, new in names.items()
    }


@pytest.mark.parametrize(
    ("name", "original", "base"),
    [
        ("fill", original_flux, "flux"),
        ("kontext", original_flux, "flux"),
        ("klein-edit", original_klein, "klein"),
    ],
)
def test_single_files_of_fill_kontext_and_klein(engines, tmp_path, name, original, base):
    case, file = CASES[name], tmp_path / "f.safetensors"
    pipe = case.make_pipe()
    pipe.transformer.proj_out.weight.mul_(-1)
    tensors = original(pipe.transformer.state_dict())
    save_file({PREFIXES["unet"] + key: tensor for key, tensor in tensors.items()}, file)
    made = jobs.pictures(engines().submit(replace(case.request, model=str(file), base=base)))
    assert jobs.difference(made[0], case.stock(pipe)) <= 1


def renamed(key, pairs):
    for new, old in pairs:
        key = key.replace(new, old)
    return key


def original_unet(unet):
    pairs = list(converters.DIFFUSERS_TO_LDM_MAPPING["unet"]["layers"].items())
    pairs += converters.DIFFUSERS_TO_LDM_MAPPING["unet"]["addition_embed_type"].items()
    for level in range(3):
        pairs.append(
            (f"down_blocks.{level}.downsamplers.0.conv", f"input_blocks.{2 * level + 2}.0.op")
        )
        pairs.append((f"up_blocks.{level}.upsamplers.0", f"output_blocks.{2 * level + 1}.2"))
        for slot, kind in enumerate(("resnets", "attentions")):
            pairs.append((f"down_blocks.{level}.{kind}.0", f"input_blocks.{2 * level + 1}.{slot}"))
            pairs += [
                (f"up_blocks.{level}.{kind}.{i}", f"output_blocks.{2 * level + i}.{slot}")
                for i in (0, 1)
            ]
    pairs += [
        (f"mid_block.{n}", f"middle_block.{i}")
        for i, n in enumerate(("resnets.0", "attentions.0", "resnets.1"))
    ]
    resnet = [
        ("norm1", "in_layers.0"),
        ("conv1", "in_layers.2"),
        ("norm2", "out_layers.0"),
        ("conv2", "out_layers.3"),
    ]
    resnet += [("time_emb_proj", "emb_layers.1"), ("conv_shortcut", "skip_connection")]
    return {renamed(k, pairs + resnet * ("resnets" in k)): v for k, v in unet.state_dict().items()}


def original_vae(vae):
    pairs = [
        ("conv_norm_out", "norm_out"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("group_norm", "norm"),
    ]
    pairs += [("to_out.0", "proj_out"), *((f"to_{n}", n) for n in "qkv"), ("resnets", "block")]
    pairs += [(f"mid_block.block.{i}", f"mid.block_{i + 1}") for i in (0, 1)]
    pairs += [
        ("down_blocks", "down"),
        ("downsamplers.0", "downsample"),
        ("upsamplers.0", "upsample"),
    ]
    pairs += [(f"up_blocks.{i}", f"up.{3 - i}") for i in range(4)]
    state = {renamed(key, pairs): value for key, value in vae.state_dict().items()}
    return {
        k: v[..., None, None] if "attn_1" in k and v.dim() == 2 else v for k, v in state.items()
    }


def original_open_clip(encoder):
    mapping, state = converters.DIFFUSERS_TO_LDM_MAPPING["openclip"], encoder.state_dict()
    original = {old: state[new] for new, old in mapping["layers"].items()}
    original["text_projection"] = original["text_projection"].T
    pairs = [
        ("text_model.encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        (".fc1", ".c_fc"),
        (".fc2", ".c_proj"),
        ("self_attn", "attn"),
    ]
    for key, value in state.items():
        if ".q_proj." in key:
            joined = torch.cat([state[key.replace("q_proj", f"{n}_proj")] for n in "qkv"])
            original[renamed(key, [*pairs, ("q_proj.", "in_proj_")])] = joined
        elif ".layers." in key and "k_proj" not in key and "v_proj" not in key:
            original[renamed(key, pairs)] = value
    return original


@pytest.mark.parametrize("channels", [4, 9])
def test_a_single_file_sdxl_checkpoint(engines, tmp_path, channels):
    pipe = tiny.inpaint(channels)
    for model in (pipe.unet, pipe.vae, pipe.text_encoder, pipe.text_encoder_2):
        next(model.parameters()).mul_(-1)  # so that the base's own weights would show
    parts = {
        "unet": original_unet(pipe.unet),
        "vae": original_vae(pipe.vae),
        "text_encoder": {f"text_model.{k}": v for k, v in pipe.text_encoder.state_dict().items()},
        "text_encoder_2": original_open_clip(pipe.text_encoder_2),
    }
    tensors = {
        PREFIXES[name] + k: v.contiguous() for name, part in parts.items() for k, v in part.items()
    }
    save_file(tensors, tmp_path / "sdxl.safetensors")
    request = jobs.inpaint(model=str(tmp_path / "sdxl.safetensors"), base="inpaint")
    assert jobs.difference(jobs.pictures(engines(3).submit(request))[0], jobs.stock(pipe)) <= 1
