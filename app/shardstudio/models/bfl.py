"""FLUX.1, FLUX.2 and XLabs' ControlNets, as Black Forest Labs' code names their layers."""

from shardstudio.models.family import Shapes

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
_XLABS = {
    "img_attn.qkv": "qkv_lora1",
    "txt_attn.qkv": "qkv_lora2",
    "img_attn.proj": "proj_lora1",
    "txt_attn.proj": "proj_lora2",
    "linear1": "qkv_lora",
    "linear2": "proj_lora",
}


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


def xlabs_lora(path: str, layout: Shapes) -> str | None:
    """Its LoRAs lie in attention processors, which leave a single block's MLP alone."""
    *block, layer = (original(path, layout) or "").split(".", 2)
    if layer not in _XLABS or path.endswith("proj_mlp"):
        return None
    return ".".join([*block, "processor", _XLABS[layer]])
