"""The text encoders, as transformers, OpenCLIP and GGUF name their layers."""

import re

from shardstudio.models.family import Shapes

_OPEN_CLIP = {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding": "positional_embedding",
    "final_layer_norm": "ln_final",
    **{f"self_attn.{n}_proj": "attn.in_proj" for n in "qkv"},
    "self_attn.out_proj": "attn.out_proj",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}
_T5_GGUF = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    **{f"0.SelfAttention.{n}": f"attn_{n}" for n in "qkvo"},
    "0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "0.layer_norm": "attn_norm",
    "1.DenseReluDense.wi_0": "ffn_gate",
    "1.DenseReluDense.wi_1": "ffn_up",
    "1.DenseReluDense.wo": "ffn_down",
    "1.layer_norm": "ffn_norm",
}


def in_text_model(path: str, layout: Shapes) -> str:
    return f"text_model.{path}"


def in_language_model(path: str, layout: Shapes) -> str:
    return f"model.{path}"


def open_clip(path: str, layout: Shapes) -> str | None:
    path = path.removeprefix("text_model.")
    if found := re.fullmatch(r"encoder\.layers\.(\d+)\.(.+)", path):
        return f"transformer.resblocks.{found[1]}.{_OPEN_CLIP[found[2]]}"
    return _OPEN_CLIP.get(path)


def tied_embedding(path: str, layout: Shapes) -> str | None:
    return "encoder.embed_tokens" if path == "shared" else None


def t5_gguf(path: str, layout: Shapes) -> str | None:
    if found := re.fullmatch(r"encoder\.block\.(\d+)\.layer\.(.+)", path):
        return f"enc.blk.{found[1]}.{_T5_GGUF.get(found[2], found[2])}"
    return _T5_GGUF.get(path)
