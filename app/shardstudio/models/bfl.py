"""What FLUX.1 and FLUX.2 share: their blocks, and what Black Forest Labs' code calls the layers."""

import re

from shardstudio.models.family import Configs, Family
from shardstudio.models.network import Blocks
from shardstudio.models.shapes import Config, Shapes, block_count, shape_of

RELEASES = "bf16, int8, fp8, GGUF or NF4"
SWAPPED = ("final_layer.adaLN_modulation.1",)  # has (shift, scale), and diffusers (scale, shift)
_SHARED_WIDTH = 3072  # of FLUX.1 and klein 4B
_ROOT = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    **{
        f"{holder}.{new}_embedder.linear_{number}": f"{old}_in.{layer}_layer"
        for holder in ("time_text_embed", "time_guidance_embed")
        for new, old in (("timestep", "time"), ("text", "vector"), ("guidance", "guidance"))
        for number, layer in ((1, "in"), (2, "out"))
    },
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    "controlnet_x_embedder": "pos_embed_input",
    "input_hint_block.conv_in": "input_hint_block.0",
    **{f"input_hint_block.blocks.{i}": f"input_hint_block.{2 * i + 2}" for i in range(6)},
    "input_hint_block.conv_out": "input_hint_block.14",
}
_DOUBLE = {
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **{f"attn.to_{n}": "img_attn.qkv" for n in "qkv"},
    **{f"attn.add_{n}_proj": "txt_attn.qkv" for n in "qkv"},
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    **{
        f"{mlp}.{layer}": f"{side}_mlp.{number}"
        for mlp, side in (("ff", "img"), ("ff_context", "txt"))
        for layer, number in (("net.0.proj", 0), ("net.2", 2), ("linear_in", 0), ("linear_out", 2))
    },
}
_SINGLE = {
    "norm.linear": "modulation.lin",
    **{f"attn.to_{n}": "linear1" for n in ("q", "k", "v", "qkv_mlp_proj")},
    "proj_mlp": "linear1",
    "proj_out": "linear2",
    "attn.to_out": "linear2",
    "attn.norm_q": "norm.query_norm",
    "attn.norm_k": "norm.key_norm",
}
_LISTS = {
    "transformer_blocks": ("double_blocks", _DOUBLE),
    "single_transformer_blocks": ("single_blocks", _SINGLE),
}
_JOINED = {
    **{name: "qkv".index(n) for n in "qkv" for name in (f"to_{n}", f"add_{n}_proj")},
    "proj_mlp": 3,
}


def _modulation_sides(config: Config) -> tuple[int, int]:
    width = config["num_attention_heads"] * config["attention_head_dim"]
    return width, 6 * width


BLOCKS = Blocks(
    tuple((path, name) for path, (name, _) in _LISTS.items()),
    modulation=r"mod(ulation)?\.lin|norm1?(_context)?\.linear",
    largest_matrix=_modulation_sides,
)


def original(path: str, layout: Shapes) -> str | None:
    blocks, _, rest = path.partition(".")
    if blocks not in _LISTS:
        return _ROOT.get(path)
    (name, layers), (index, _, layer) = _LISTS[blocks], rest.partition(".")
    return f"{name}.{index}.{layers[layer]}" if layer in layers else None


def onetrainer_lora(path: str, layout: Shapes) -> str | None:
    """The original names, with a number for each of the layers that are joined there."""
    number = _JOINED.get(path.rpartition(".")[2])
    return None if number is None else f"{original(path, layout)}.{number}"


def has_flux_blocks(updates: Shapes, most_double: int) -> bool:
    """Qwen-Image, SD3, AuraFlow and Hunyuan have like names, but more blocks or other layers."""
    text = "\n".join(updates)
    doubles = re.findall(r"(?<!single_)(?:double|transformer)_blocks_(\d{1,9})", text)
    is_other = re.search(
        r"attn[12]|transformer_blocks_\d+_(img|txt)_|_fc[12]|(put|up|down)_blocks|joint_",
        text,
    )
    has_blocks = re.search(r"(double|single|transformer)_blocks_", text)
    return bool(has_blocks) and not is_other and max(map(int, doubles), default=0) < most_double


def transformer_config(names: Shapes) -> Config:
    """From the shapes of a transformer, with the original names or diffusers'."""
    return {
        "joint_attention_dim": shape_of(names, "txt_in", "context_embedder")[1],
        "num_layers": block_count(names, "double_blocks")
        or block_count(names, "transformer_blocks"),
        "num_single_layers": block_count(names, "single_blocks")
        or block_count(names, "single_transformer_blocks"),
    }


class BflFamily(Family):
    denoiser = "transformer"
    half_precision = "bfloat16"
    usual_size_multiple = 16

    def size_multiple(self, configs: Configs) -> int:
        return 2 * self.vae_scale(configs)

    def lora_doubt(self, layers: Shapes) -> str | None:
        for path, shape in layers.items():
            is_attention = path.startswith("transformer_blocks.") and ".attn." in path
            if not is_attention or shape[0] != _SHARED_WIDTH:
                return None
        return "changes only layers that FLUX.1 and FLUX.2 klein 4B both have"
