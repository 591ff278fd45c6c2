"""From the tensor names of the original Flux to those of diffusers."""

from collections.abc import Iterator

import torch

from app.families.family import DENOISER_PREFIX
from app.worker.families import Tensors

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
