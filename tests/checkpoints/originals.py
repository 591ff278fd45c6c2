"""Writes small models as single files. Its names are its own, and not taken from the app's."""

import itertools
import json
import re

import gguf
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

DENOISER = "model.diffusion_model."
_FLUX_ROOT = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    **{
        f"{old}_in.{layer}_layer": f"time_text_embed.{new}_embedder.linear_{number}"
        for old, new in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for layer, number in (("in", 1), ("out", 2))
    },
}
# A name on the left may hold several on the right, stacked along the first dimension.
_FLUX_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_FLUX_LISTS = {"double_blocks": "transformer_blocks", "single_blocks": "single_transformer_blocks"}

NF4_VALUES = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)
_T5_GGUF = [
    ("encoder.block.", "enc.blk."),
    ("shared", "token_embd"),
    ("encoder.final_layer_norm", "enc.output_norm"),
    ("layer.0.SelfAttention.relative_attention_bias", "attn_rel_b"),
    ("layer.0.SelfAttention.", "attn_"),
    ("layer.0.layer_norm", "attn_norm"),
    ("layer.1.layer_norm", "ffn_norm"),
    ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
    ("layer.1.DenseReluDense.wi_1", "ffn_up"),
    ("layer.1.DenseReluDense.wo", "ffn_down"),
]


def original_flux(state):
    """Black Forest Labs' layout of a diffusers state dict."""
    names = {old: [new] for old, new in _FLUX_ROOT.items()}
    for old_list, new_list in _FLUX_LISTS.items():
        for old, new in _FLUX_BLOCK.items():
            if old.startswith(("img", "txt")) == (old_list == "double_blocks"):
                for i in range(4):
                    names[f"{old_list}.{i}.{old}"] = [f"{new_list}.{i}.{n}" for n in new.split()]
    original = {}
    for kind in ("weight", "bias"):
        if f"norm_out.linear.{kind}" in state:
            halves = state[f"norm_out.linear.{kind}"].chunk(2)
            original[f"final_layer.adaLN_modulation.1.{kind}"] = torch.cat(halves[::-1])
        for old, new in names.items():
            if f"{new[0]}.{kind}" in state:
                suffix = "scale" if old.endswith("_norm") else kind
                original[f"{old}.{suffix}"] = torch.cat([state[f"{n}.{kind}"] for n in new])
    return original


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
    double = {old: new for old, new in _FLUX_BLOCK.items() if "_attn." in old}
    for side, layer in (("img", "ff"), ("txt", "ff_context")):
        double |= {f"{side}_mlp.0": f"{layer}.linear_in", f"{side}_mlp.2": f"{layer}.linear_out"}
    single = {old: new for old, new in _FLUX_BLOCK.items() if old.startswith("norm.")}
    single |= {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
    for old_list, layers, count in (("double_blocks", double, 2), ("single_blocks", single, 3)):
        new_list = _FLUX_LISTS[old_list]
        for i, (old, new) in itertools.product(range(count), layers.items()):
            names[f"{old_list}.{i}.{old}"] = [f"{new_list}.{i}.{n}" for n in new.split()]
    last = torch.cat(state["norm_out.linear.weight"].chunk(2)[::-1])
    return {"final_layer.adaLN_modulation.1.weight": last} | {
        f"{old}.{'scale' if old.endswith('_norm') else 'weight'}": torch.cat(
            [state[f"{n}.weight"] for n in new]
        )
        for old, new in names.items()
    }


def renamed(key, pairs):
    for new, old in pairs:
        key = key.replace(new, old)
    return key


def original_unet(state):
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
    return {renamed(k, pairs + resnet * ("resnets" in k)): v for k, v in state.items()}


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


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def save(tensors, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: t.contiguous().clone() for key, t in tensors.items()}, path, metadata)
    return path


def original_clip(encoder):
    return under("text_model.", encoder.state_dict())


def original_t5(encoder):
    return {k: v for k, v in encoder.state_dict().items() if "embed_tokens" not in k}


def t5_for_gguf(tensors):
    return {renamed(key, _T5_GGUF): tensor for key, tensor in tensors.items()}


def sdxl_file(pipe):
    return (
        under(DENOISER, original_unet(pipe.unet.state_dict()))
        | under("first_stage_model.", original_vae(pipe.vae))
        | under("conditioner.embedders.0.transformer.", original_clip(pipe.text_encoder))
        | under("conditioner.embedders.1.model.", original_open_clip(pipe.text_encoder_2))
    )


def flux_parts_of_a_file(pipe):
    return (
        under("text_encoders.clip_l.transformer.", original_clip(pipe.text_encoder))
        | under("text_encoders.t5xxl.transformer.", original_t5(pipe.text_encoder_2))
        | under("vae.", original_vae(pipe.vae))
    )


def original_xlabs(net):
    state = net.state_dict()
    names = {f"input_hint_block.blocks.{i}": f"input_hint_block.{2 * i + 2}" for i in range(6)}
    names |= {"input_hint_block.conv_in": "input_hint_block.0"}
    names |= {"input_hint_block.conv_out": "input_hint_block.14"}
    names |= {"controlnet_x_embedder": "pos_embed_input"}
    own = {k: v for k, v in state.items() if k.startswith(("controlnet_", "input_hint"))}
    return original_flux(state) | {renamed(k, names.items()): v for k, v in own.items()}


def load_original(model, to_original, tensors):
    """Gives the model the weights that an original state dict has, by numbering its elements."""
    flat = torch.cat([weight.flatten() for weight in model.state_dict().values()])
    numbers = torch.arange(len(flat), dtype=torch.float64)
    sizes = [weight.numel() for weight in model.state_dict().values()]
    numbered = {
        key: own.view(weight.shape)
        for (key, weight), own in zip(model.state_dict().items(), numbers.split(sizes), strict=True)
    }
    for key, places in to_original(numbered).items():
        flat[places.flatten().long()] = tensors[key].flatten().float()
    for weight, values in zip(model.state_dict().values(), flat.split(sizes), strict=True):
        weight.copy_(values.view(weight.shape))


def _is_quantised(key, tensor):
    return tensor.dim() == 2 and re.search(r"block|blk|token_embd", key) and "rel" not in key


def write_gguf(tensors, path, forms):
    """Returns the values that the file stands for. ``forms`` are given to its matrices in turn."""
    writer, meant, forms = gguf.GGUFWriter(path, "flux"), dict(tensors), itertools.cycle(forms)
    for key, tensor in tensors.items():
        form = gguf.GGMLQuantizationType[next(forms) if _is_quantised(key, tensor) else "F32"]
        data = gguf.quantize(tensor.numpy(), form)
        writer.add_tensor(key, data, raw_dtype=form)
        meant[key] = torch.tensor(gguf.dequantize(data, form))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def quantised(tensors, form):
    """The tensors of a safetensors file, and the values that they stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for key, tensor in tensors.items():
        if _is_quantised(key, tensor):
            own, meant[key] = _QUANTISERS[form](key, tensor)
            stored |= own
    return stored, meant


def _fp8(key, tensor):
    narrow = tensor.to(torch.float8_e5m2)
    return {key: narrow}, narrow.float()


def _scaled(name):
    def quantise(key, tensor):
        scale = tensor.abs().max() / 448
        narrow, layer = (tensor / scale).to(torch.float8_e4m3fn), key.removesuffix("weight")
        own = {key: narrow, layer + name: scale, layer + "scale_input": torch.tensor(3.0)}
        return own, narrow.float() * scale

    return quantise


def _nf4(nested):
    def quantise(key, tensor):
        blocks = tensor.reshape(-1, 64)
        absmax, state = blocks.abs().amax(1), {"blocksize": 64, "shape": list(tensor.shape)}
        codes = ((blocks / absmax[:, None])[..., None] - NF4_VALUES).abs().argmin(-1)
        own = {"absmax": absmax, "quant_map": NF4_VALUES}
        if nested:
            levels, offset = torch.linspace(-1, 1, 256), float(absmax.mean())
            outer = torch.stack([part.abs().max() for part in (absmax - offset).split(256)])
            each = outer.repeat_interleave(256)[: len(absmax)]
            inner = (((absmax - offset) / each)[:, None] - levels).abs().argmin(-1)
            absmax = levels[inner] * each + offset
            own |= {"absmax": inner.byte(), "nested_absmax": outer, "nested_quant_map": levels}
            state |= {"nested_blocksize": 256, "nested_offset": offset}
        own["quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
        pairs = codes.view(-1, 2)
        stored = under(f"{key}.", own) | {key: (16 * pairs[:, :1] + pairs[:, 1:]).byte()}
        return stored, (NF4_VALUES[codes] * absmax[:, None]).view(tensor.shape)

    return quantise


def _nvfp4(key, tensor):
    """As ComfyUI writes it."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, blocks = torch.cat([values, -values]), tensor.view(len(tensor), -1, 16)
    overall = tensor.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / overall).clamp(max=448).to(torch.float8_e4m3fn)
    each = scales.float()[..., None] * overall
    codes = ((blocks / each)[..., None] - values).abs().argmin(-1)
    pairs = codes.view(len(tensor), -1, 2)
    own = {
        "weight": (16 * pairs[..., 0] + pairs[..., 1]).byte(),
        "weight_scale": _tiled(scales.float()).to(torch.float8_e4m3fn),
        "weight_scale_2": overall,
        "comfy_quant": torch.tensor([*b'{"format": "nvfp4"}']).byte(),
    }
    return under(key.removesuffix("weight"), own), (values[codes] * each).view(tensor.shape)


def _mxfp8(key, tensor):
    blocks = tensor.view(len(tensor), -1, 32)
    exponents = (blocks.abs().amax(2) / 448).log2().ceil()
    narrow = (blocks / 2 ** exponents[..., None]).to(torch.float8_e4m3fn)
    own = {
        "weight": narrow.view(tensor.shape),
        "weight_scale": _tiled(exponents + 127).byte(),
        "comfy_quant": torch.tensor([*b'{"format": "mxfp8"}']).byte(),
    }
    meant = narrow.float() * 2 ** exponents[..., None]
    return under(key.removesuffix("weight"), own), meant.view(tensor.shape)


def _tiled(scales):
    """The place of each scale is that in cuBLAS's manual."""
    height, width = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    row, column = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    tile = row // 128 * (width // 4) + column // 4
    tiled = torch.zeros(height * width)
    tiled[512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4] = scales
    return tiled.view(height, width)


_QUANTISERS = {
    "mxfp8": _mxfp8,
    "nvfp4": _nvfp4,
    "fp8": _fp8,
    "scaled": _scaled("scale_weight"),
    "scaled, newer names": _scaled("weight_scale"),
    "nf4": _nf4(nested=False),
    "nf4, nested": _nf4(nested=True),
}
