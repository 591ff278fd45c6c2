"""ComfyUI's and llama.cpp's names for the families that read Qwen's language models.

Each function renames a state dict of diffusers or transformers. None shares code with the app.
"""

import re

import gguf
import torch

from tests import int8

_KREA = (
    (r"^img_in\.", "first."),
    (r"^time_embed\.linear_1", "tmlp.0"),
    (r"^time_embed\.linear_2", "tmlp.2"),
    (r"^time_mod_proj", "tproj.1"),
    (r"^txt_in\.norm\.weight", "txtmlp.0.scale"),
    (r"^txt_in\.linear_1", "txtmlp.1"),
    (r"^txt_in\.linear_2", "txtmlp.3"),
    (r"^text_fusion", "txtfusion"),
    (r"^transformer_blocks", "blocks"),
    (r"^final_layer\.scale_shift_table", "last.modulation.lin"),
    (r"^final_layer\.norm\.weight", "last.norm.scale"),
    (r"^final_layer", "last"),
    (r"scale_shift_table", "mod.lin"),
    (r"norm1\.weight", "prenorm.scale"),
    (r"norm2\.weight", "postnorm.scale"),
    (r"norm_(.)\.weight", r"qknorm.\1norm.scale"),
    (r"to_out\.0", "wo"),
    (r"to_gate", "gate"),
    (r"to_([qkv])", r"w\1"),
    (r"\.ff\.", ".mlp."),
)
_Z_IMAGE = (
    (r"^all_(\w+)\.2-1", r"\1"),
    (r"to_out\.0", "out"),
    (r"norm_([qk])", r"\1_norm"),
)
_WAN = (
    (r"(\d)\.norm1\.", r"\1.residual.0."),
    (r"(\d)\.conv1\.", r"\1.residual.2."),
    (r"(\d)\.norm2\.", r"\1.residual.3."),
    (r"(\d)\.conv2\.", r"\1.residual.6."),
    (r"conv_shortcut", "shortcut"),
    (r"^quant_conv", "conv1"),
    (r"^post_quant_conv", "conv2"),
    (r"conv_in", "conv1"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"mid_block\.resnets\.0", "middle.0"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"mid_block\.resnets\.1", "middle.2"),
)
_WAN_PART = re.compile(r"(\w+\.(down|up)_blocks\.(\d+)(?:\.resnets\.\d+|\.\w+ers?(?:\.0)?)?)(\..+)")


def _renamed(state, rules):
    for old, new in rules:
        state = {re.sub(old, new, key): tensor for key, tensor in state.items()}
    return state


def _fused(state, name, *layers):
    state = dict(state)
    for key in [key for key in state if key.endswith(f"{layers[0]}.weight")]:
        parts = [state.pop(key.replace(layers[0], layer)) for layer in layers]
        state[key.replace(layers[0], name)] = torch.cat(parts)
    return state


def krea(state):
    state = _renamed(state, _KREA)
    return {key: t.flatten() if key.endswith("mod.lin") else t for key, t in state.items()}


def qwen21(state):
    return _fused(state, "gate_up", "gate_layer", "proj")


def z_image(state):
    return _renamed(_fused(state, "qkv", "to_q", "to_k", "to_v"), _Z_IMAGE)


def wan_vae(state, is_nested):
    """The resnets and resamplers are numbered as they come: in each half, or in each level."""
    lists, renamed = {}, {}
    for key, tensor in _renamed(state, _WAN).items():
        if is_nested and tensor.dim() == 4 and not re.search(r"resample|middle\.1|gamma", key):
            tensor = tensor[:, :, None]
        if found := _WAN_PART.fullmatch(key):
            part, way, level, rest = found.groups()
            holder = f"{key.partition('.')[0]}.{way}samples"
            holder += f".{level}.{way}samples" if is_nested else ""
            parts = lists.setdefault(holder, {})
            key = f"{holder}.{parts.setdefault(part, len(parts))}{rest}"
        renamed[key] = tensor
    return renamed


def encoder(state, language="model.", vision="model.visual."):
    """Without ``vision``, the tower is left out."""
    renamed = {}
    for key, tensor in state.items():
        key = key.removeprefix("model.").removeprefix("language_model.")
        if not key.startswith("visual."):
            renamed[key if key.startswith("lm_head") else language + key] = tensor
        elif vision:
            renamed[vision + key.removeprefix("visual.")] = tensor
    return renamed


def llama_cpp(state):
    """By llama.cpp's own table."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 64)
    state = encoder(state, vision=None)
    return {names.get_name(key, (".weight", ".bias")): tensor for key, tensor in state.items()}


def _is_quantised(key, tensor):
    is_chosen = re.search(r"blocks\.|blk\.|layers\.|refiner\.|embed_tokens|token_embd", key)
    return bool(is_chosen) and tensor.dim() == 2 and key.endswith(".weight")


def in_int8(tensors):
    """The tensors of a file, and the values that they stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for key, tensor in tensors.items():
        if _is_quantised(key, tensor):
            stored |= int8.layer(key.removesuffix(".weight"), tensor, 4)
            meant[key] = int8.decoded(*int8.encoded(tensor, 4), 4)
    return stored, meant


def in_scaled_fp8(tensors):
    stored, meant = tensors | {"scaled_fp8": torch.zeros(0).to(torch.float8_e4m3fn)}, dict(tensors)
    for key, tensor in tensors.items():
        if _is_quantised(key, tensor):
            scale = tensor.abs().max() / 448
            stored[key] = (tensor / scale).to(torch.float8_e4m3fn)
            stored[key.removesuffix("weight") + "scale_weight"] = scale
            meant[key] = stored[key].float() * scale
    return stored, meant


def write_gguf(tensors, path, architecture="qwen_image"):
    """In Q8_0, as ComfyUI-GGUF's tools leave it. Returns the values that the file stands for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, meant = gguf.GGUFWriter(path, architecture), dict(tensors)
    for key, tensor in tensors.items():
        is_quantised = _is_quantised(key, tensor)
        if tensor.dim() > 4 or (is_quantised and tensor.shape[1] % 32):
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
            tensor = tensor.reshape(-1, 32)
        while tensor.dim() > 1 and len(tensor) == 1:  # llama.cpp drops such sides
            tensor = tensor[0]
        form = gguf.GGMLQuantizationType["Q8_0" if is_quantised else "F32"]
        data = gguf.quantize(tensor.numpy(), form)
        writer.add_tensor(key, data, raw_dtype=form)
        meant[key] = torch.tensor(gguf.dequantize(data, form)).view(meant[key].shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant
