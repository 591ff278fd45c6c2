"""Z-Image's transformer and its ControlNets, as single files hold them."""

import math
import re

from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import (
    Config,
    Shapes,
    block_count,
    denoiser_prefix,
    denoiser_shapes,
    shape_of,
)

_RELEASES = "bf16, int8, fp8 or GGUF"
_COMFY = {
    r"^all_(x_embedder|final_layer)\.2-1": r"\1",
    r"\.to_[qkv]$": ".qkv",
    r"\.to_out\.0$": ".out",
    r"\.norm_([qk])$": r".\1_norm",
}
_PATCH_LATENTS = 4


def _comfy(path: str, layout: Shapes) -> str:
    for new, old in _COMFY.items():
        path = re.sub(new, old, path)
    return path


def is_transformer(names: Shapes) -> bool:
    return "cap_pad_token" in names


def _config(names: Shapes, layers: str, refiner: str) -> Config:
    width = names[f"{layers}.0.feed_forward.w1.weight"][1]
    (head,) = shape_of(names, f"{layers}.0.attention.q_norm", f"{layers}.0.attention.norm_q")
    heads = width // head
    count = block_count(names, refiner)
    return {"dim": width, "n_heads": heads, "n_kv_heads": heads, "n_refiner_layers": count}


def _find_transformer(shapes: Shapes) -> Found:
    if is_transformer(names := denoiser_shapes(shapes)):
        config = {
            "in_channels": shape_of(names, "x_embedder", "all_x_embedder.2-1")[1] // _PATCH_LATENTS,
            "n_layers": block_count(names, "layers"),
            "cap_feat_dim": names["cap_embedder.1.weight"][1],
        }
        yield denoiser_prefix(shapes), {**_config(names, "layers", "noise_refiner"), **config}


def _find_controlnet(shapes: Shapes) -> Found:
    if not (first := shapes.get("control_all_x_embedder.2-1.weight")):
        return
    config = dict(_config(shapes, "control_layers", "control_noise_refiner"))
    steers_refiner = "control_noise_refiner.0.after_proj.weight" in shapes
    refiners = [*range(config["n_refiner_layers"])]
    config |= {
        "control_in_dim": first[1] // _PATCH_LATENTS,
        "control_layer_count": block_count(shapes, "control_layers"),
        "add_control_noise_refiner": "control_noise_refiner" if steers_refiner else None,
        "control_refiner_layers_places": refiners if steers_refiner else None,
    }
    yield "", config


def _controlnet_settings(template: Config, told: Config) -> Config:
    """Every published one spreads its blocks evenly over the denoiser's."""
    config, depth = dict(told), template.get("n_layers", 30)
    step = math.ceil(depth / config.pop("control_layer_count"))
    return config | {"control_layers_places": [*range(0, depth, step)]}


def _blocks(*lists: str) -> Blocks:
    return Blocks(tuple((name, name) for name in lists))


TRANSFORMER = NetworkClass(
    "ZImageTransformer2DModel",
    _find_transformer,
    (_comfy,),
    quantised_releases=_RELEASES,
    blocks=_blocks("layers", "noise_refiner", "context_refiner"),
)
CONTROLNET = NetworkClass(
    "ZImageControlNetModel",
    _find_controlnet,
    (_comfy,),
    quantised_releases=_RELEASES,
    blocks=_blocks("control_layers", "control_noise_refiner"),
    settings=_controlnet_settings,
)
