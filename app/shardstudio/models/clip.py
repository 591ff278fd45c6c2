"""CLIP's text encoder, as transformers and OpenCLIP store it."""

import re
from collections.abc import Iterator

from shardstudio.models.family import OpenTokenizer
from shardstudio.models.network import Found, NetworkClass
from shardstudio.models.shapes import Config, Shapes, block_count, under, with_layer

L_WIDTH, G_WIDTH, _HEAD_WIDTH = 768, 1280, 64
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


def in_text_model(path: str, layout: Shapes) -> str:
    return f"text_model.{path}"


def open_clip(path: str, layout: Shapes) -> str | None:
    path = path.removeprefix("text_model.")
    if found := re.fullmatch(r"encoder\.layers\.(\d+)\.(.+)", path):
        return f"transformer.resblocks.{found[1]}.{_OPEN_CLIP[found[2]]}"
    return _OPEN_CLIP.get(path)


def encoders_in(shapes: Shapes) -> Iterator[tuple[str, Config, int | None]]:
    """Each one's prefix and configuration, and the width of its projection."""
    for prefix, own in with_layer(r"(?:text_model\.)?embeddings\.token_embedding", shapes):
        names = under("text_model.", own) or own
        config = _config(
            tokens=names["embeddings.token_embedding.weight"],
            positions=names["embeddings.position_embedding.weight"],
            mlp=names["encoder.layers.0.mlp.fc1.weight"],
            layers=block_count(names, "encoder.layers"),
        )
        yield prefix, config, _projection_width(own)
    for prefix, names in with_layer("ln_final", shapes):
        config = _config(
            tokens=names["token_embedding.weight"],
            positions=names["positional_embedding"],
            mlp=names["transformer.resblocks.0.mlp.c_fc.weight"],
            layers=block_count(names, "transformer.resblocks"),
        )
        yield prefix, config, _projection_width(names) or config["hidden_size"]


def _config(
    tokens: tuple[int, ...], positions: tuple[int, ...], mlp: tuple[int, ...], layers: int
) -> Config:
    vocabulary, width = tokens
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp[0],
        "num_hidden_layers": layers,
        "max_position_embeddings": positions[0],
    }


def _projection_width(names: Shapes) -> int | None:
    shape = names.get("text_projection.weight") or names.get("text_projection", ())[::-1]
    return shape[0] if shape else None


def is_clip_g(prefix: str, config: Config) -> bool:
    return config["hidden_size"] == G_WIDTH or bool(re.search(r"clip_g|embedders\.1", prefix))


def settings(template: Config, told: Config) -> Config:
    """No shape tells the number of heads."""
    config = {**template, **told}
    if told["hidden_size"] != template.get("hidden_size"):
        config["num_attention_heads"] = max(1, told["hidden_size"] // _HEAD_WIDTH)
    return config


def open_tokenizer(pad_token: str = "<|endoftext|>") -> OpenTokenizer:
    options = {"model_max_length": 77, "pad_token": pad_token}
    return OpenTokenizer("CLIPTokenizer", "tokenizers/clip", ("vocab.json", "merges.txt"), options)


def _find(shapes: Shapes) -> Found:
    found = encoders_in(shapes)
    return [(prefix, config) for prefix, config, _ in found if not is_clip_g(prefix, config)]


CLIP_L = NetworkClass(
    "CLIPTextModel",
    _find,
    (in_text_model, open_clip),
    lora_prefixes=("clip_l_", "text_encoders_clip_l_transformer_"),
    settings=settings,
)
