"""A part's tensors under the names that its class uses. They are views of mapped files."""

import math
import mmap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils

from app.checkpoints import Part
from app.checkpoints.headers import read_entries
from app.checkpoints.sources import incomplete
from app.errors import ModelError
from app.families.family import DENOISER_PREFIX
from app.families.sdxl import PREFIXES

Tensors = dict[str, torch.Tensor]

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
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


def read(name: str, part: Part, model: Any) -> Tensors:
    assert part.source is not None
    tensors: Tensors = {}
    for file in part.files:
        tensors |= _mapped(part.source.path(file), part.source.name)
    if part.single_file:
        try:
            tensors = _converted(name, tensors, model)
        except KeyError as error:
            raise ModelError(
                f"{part.source.name} lacks the tensor {error} that its base model's {name} has. "
                "Give a base of the same architecture."
            ) from None
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(tensors)
    if part.class_name == "CLIPTextModel":  # published files predate the loss of this prefix
        return {key.removeprefix("text_model."): tensor for key, tensor in tensors.items()}
    return tensors


def _mapped(path: Path, owner: str) -> Tensors:
    """Read-only. safetensors maps copy-on-write, which a host smaller than the file refuses."""
    entries, tensors = read_entries(path, owner), {}
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for key, entry in entries.items():
        dtype, count = _DTYPES.get(entry.dtype), math.prod(entry.shape)
        if dtype is None or count == 0:
            continue  # no weight is like this; one that is needed is reported as missing
        if entry.end - entry.start != count * dtype.itemsize:
            raise incomplete(owner, f"the size of {key} in {path.name} does not match its shape")
        with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
            flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=entry.start)
        tensors[key] = flat.view(entry.shape)
    return tensors


def _converted(name: str, tensors: Tensors, model: Any) -> Tensors:
    if name == "transformer":
        return dict(flux_from_original(tensors))
    if name == "unet":
        return single_file_utils.convert_ldm_unet_checkpoint(tensors, model.config)
    if name == "vae":
        return single_file_utils.convert_ldm_vae_checkpoint(tensors, model.config)
    if name == "text_encoder":
        return single_file_utils.convert_ldm_clip_checkpoint(tensors)
    return single_file_utils.convert_open_clip_checkpoint(model, tensors, prefix=PREFIXES[name])


def flux_from_original(tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """diffusers' converter copies every attention weight into host memory; this takes views."""
    for key, tensor in tensors.items():
        path, _, kind = key.removeprefix(DENOISER_PREFIX).rpartition(".")
        kind = "weight" if kind == "scale" else kind
        blocks, _, rest = path.partition(".")
        index, _, layer = rest.partition(".")
        if path in _FLUX_ROOT:
            yield f"{_FLUX_ROOT[path]}.{kind}", tensor
        elif path == "final_layer.adaLN_modulation.1":  # (shift, scale) becomes (scale, shift)
            yield f"norm_out.linear.{kind}", torch.cat(tensor.chunk(2)[::-1])
        elif blocks in _FLUX_LISTS and layer in _FLUX_BLOCK:
            targets = _FLUX_BLOCK[layer].split()
            shares = [4 if target == "proj_mlp" else 1 for target in targets]
            rows = [share * len(tensor) // sum(shares) for share in shares]
            for target, values in zip(targets, tensor.split(rows), strict=True):
                yield f"{_FLUX_LISTS[blocks]}.{index}.{target}.{kind}", values
