"""Qwen's language models as text encoders, and what the families that read them have in common."""

import functools
import re
from collections.abc import Iterator, Mapping

from shardstudio.models.family import Configs, Family, OpenTokenizer
from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import Config, Shapes, block_count, shape_of, under

RELEASES = "bf16, int8, fp8 or GGUF"
# Files with Qwen3's shapes that are other models: Qwen3-VL without its tower, or ACE-Step's.
QWEN3_LOOKALIKE = r"(?<![a-z])(vl(?![a-z])|ace.?(step|\d)|embedding|rerank)"
_DEPTHS = {2560: 36, 3584: 28, 4096: 36}  # of the published ones, by their widths
# Where files keep the language model and the vision tower.
_LANGUAGE = ("model.language_model.", "language_model.", "model.", "")
_VISION = ("model.visual.", "visual.")
_FIRST_LAYER = re.compile(
    rf"((?:.*?\.)??)({'|'.join(map(re.escape, _LANGUAGE))})layers\.0\.self_attn\.q_proj\.weight"
)
_GGUF = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{n}_proj": f"attn_{n}" for n in "qkv"},
    **{f"self_attn.{n}_norm": f"attn_{n}_norm" for n in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{n}_proj": f"ffn_{n}" for n in ("gate", "up", "down")},
}


def _in_gguf(path: str, layout: Shapes | None = None) -> str | None:
    if found := re.fullmatch(r"layers\.(\d+)\.(.+)", path):
        return f"blk.{found[1]}.{_GGUF.get(found[2], found[2])}"
    return _GGUF.get(path)


def _moved(language: str, vision: str, path: str, layout: Shapes) -> str:
    """A layer of any of these classes, in a file that keeps the two halves under these names."""
    if path.startswith("visual."):
        return vision + path.removeprefix("visual.")
    return language + path.removeprefix("language_model.")


def _in_safetensors(shapes: Shapes) -> Iterator[tuple[str, str, Shapes]]:
    """Each one's prefix, its architecture as GGUF names it, and its language model's shapes."""
    for found in filter(None, map(_FIRST_LAYER.fullmatch, shapes)):
        own = under(found[1], shapes)
        names = under(found[2], own)
        sees = any(key.startswith(_VISION) for key in own)
        if "layers.0.self_attn.q_norm.weight" in names:
            is_half = "language_model." in found[2]
            yield found[1], "qwen3vl" if sees or is_half else "qwen3", names
        elif sees:
            yield found[1], "qwen2vl", names


def _language_config(names: Shapes) -> Config:
    def shape(path: str) -> tuple[int, ...]:
        return shape_of(names, path, _in_gguf(path) or path)

    vocabulary, width = shape("embed_tokens")
    config = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shape("layers.0.mlp.up_proj")[0],
        "num_hidden_layers": block_count(names, "layers") or block_count(names, "blk"),
    }
    if not any(key.endswith("q_norm.weight") for key in names):
        return config  # no shape of Qwen2.5 tells its heads
    (head,) = shape("layers.0.self_attn.q_norm")
    return config | {
        "head_dim": head,
        "num_attention_heads": shape("layers.0.self_attn.q_proj")[0] // head,
        "num_key_value_heads": shape("layers.0.self_attn.k_proj")[0] // head,
    }


def _find_language(architecture: str, shapes: Shapes) -> Found:
    for prefix, found, names in _in_safetensors(shapes):
        if found == architecture:
            yield prefix, _language_config(names)
    if f"{architecture}.blk.0.attn_q.weight" in shapes:
        yield f"{architecture}.", _language_config(under(f"{architecture}.", shapes))


def _find_with_vision(architecture: str, shapes: Shapes) -> Found:
    """The vision tower's settings are the base's. A GGUF file has none."""
    for prefix, found, names in _in_safetensors(shapes):
        if found == architecture and any(key.startswith(_VISION) for key in under(prefix, shapes)):
            yield prefix, {"text_config": _language_config(names)}


def language_config(config: Config) -> Config:
    """Of a model with a vision tower or without."""
    return config.get("text_config") or config


def has_vision(config: Config) -> bool:
    return "vision_config" in config


def _language_settings(template: Config, told: Config) -> Config:
    config = {**language_config(template), **told}
    if len(config.get("layer_types") or ()) != config["num_hidden_layers"]:
        config.pop("layer_types", None)
    return config


def _vision_settings(template: Config, told: Config) -> Config:
    return {**template, "text_config": _language_settings(template, told["text_config"])}


_NAMINGS = tuple(
    functools.partial(_moved, language, vision)
    for language, vision in (
        ("model.", "model.visual."),
        ("model.language_model.", "visual."),
        ("language_model.", "visual."),
        ("", "visual."),
    )
)
_LORA_PREFIXES = tuple(
    f"text_encoders_{name}_transformer_"
    for name in ("qwen3_4b", "qwen3vl_4b", "qwen3vl_8b", "qwen25_7b")
)


def language_model(name: str, architecture: str) -> NetworkClass:
    """``architecture`` is its name in GGUF files."""
    return NetworkClass(
        name,
        functools.partial(_find_language, architecture),
        (*_NAMINGS, _in_gguf),
        lora_prefixes=_LORA_PREFIXES,
        quantised_releases=RELEASES,
        blocks=Blocks((("layers", "blk"), *(("layers", f"{own}layers") for own in _LANGUAGE))),
        settings=_language_settings,
    )


def with_vision(name: str, architecture: str) -> NetworkClass:
    return NetworkClass(
        name,
        functools.partial(_find_with_vision, architecture),
        _NAMINGS,
        lora_prefixes=_LORA_PREFIXES,
        quantised_releases=RELEASES,
        blocks=Blocks(tuple(("language_model.layers", f"{own}layers") for own in _LANGUAGE)),
        settings=_vision_settings,
    )


QWEN3 = language_model("Qwen3Model", "qwen3")
QWEN3_VL_TEXT = language_model("Qwen3VLTextModel", "qwen3vl")
QWEN3_VL = with_vision("Qwen3VLModel", "qwen3vl")
# As folders name them. Their heads are never read.
QWEN3_WITH_HEAD = NetworkClass("Qwen3ForCausalLM")
QWEN3_VL_WITH_HEAD = NetworkClass("Qwen3VLForConditionalGeneration")


def open_tokenizer(repo: str) -> OpenTokenizer:
    files = "tokenizer.json", "tokenizer_config.json"
    return OpenTokenizer("Qwen2Tokenizer", repo, files, {"model_max_length": 131072})


class QwenTextFamily(Family):
    """A transformer that reads one of these models, and is guided by a second pass."""

    denoiser = "transformer"
    text_encoders = ("text_encoder",)
    tokenizers: tuple[str, ...] = ("tokenizer",)
    half_precision = "bfloat16"
    usual_size_multiple = 16
    latent_channels = 16
    pads_prompts = False
    # For the checks: each component's name for people, and the key of the denoiser's
    # configuration that must agree with it.
    text_encoder_title: str
    text_width_key: str
    vae_title: str
    latents_per_token: int

    def size_multiple(self, configs: Configs) -> int:
        return 2 * self.vae_scale(configs)

    def as_loaded(self, component: str, class_name: str, config: Config) -> tuple[str, Config]:
        """Of its text encoder's classes, the last has a head, and the first is that without it."""
        first, *_, with_head = self.networks["text_encoder"]
        return first.name if class_name == with_head.name else class_name, config

    def part_fault(self, component: str, configs: Configs) -> str | None:
        transformer, part = configs["transformer"], configs[component]
        if component == "vae":
            taken = transformer.get("in_channels")
            given = self.latents_per_token * _latent_channels(part, self.latent_channels)
            what = f"{taken} channels and the VAE gives {given}. Use {self.vae_title}."
        elif fault := self._depth_fault(language_config(part)):
            return fault
        else:
            taken = transformer.get(self.text_width_key)
            given = language_config(part).get("hidden_size", 0)
            what = (
                f"a text encoder that is {taken} wide, and this one is {given}. Use "
                f"{self.text_encoder_title}."
            )
        return None if taken in (None, given) else f"The transformer takes {what}"

    def _depth_fault(self, encoder: Config) -> str | None:
        """People cut off the layers that klein never reads. These families read the last ones."""
        depth = encoder.get("num_hidden_layers")
        whole = _DEPTHS.get(encoder.get("hidden_size", 0), depth)
        if depth in (None, whole):
            return None
        return (
            f"The text encoder has {depth} layers, and {self.title} needs one of {whole}. Use "
            f"{self.text_encoder_title}."
        )


def only_attention(updates: Shapes, width: int, key_width: int) -> bool:
    """Whether a LoRA changes nothing in blocks but attention of this size, by diffusers' names."""
    in_blocks = {name: shape for name, shape in updates.items() if "blocks_" in name}
    return bool(in_blocks) and all(
        re.search(r"(?<!single_)transformer_blocks_\d+_attn_to_([qkv]|out_0)$", name)
        and shape == (key_width if name.endswith(("_k", "_v")) else width, width)
        for name, shape in in_blocks.items()
    )


def _latent_channels(vae: Mapping[str, int], usual: int) -> int:
    return vae.get("z_dim") or vae.get("latent_channels") or usual
