"""Z-Image's transformer and its ControlNets, as single files hold them."""

import math
import re
from collections.abc import Callable

from shardstudio.models.network import Blocks, Found, NetworkClass
from shardstudio.models.shapes import (
    Config,
    Shapes,
    block_count,
    denoiser_prefix,
    denoiser_shapes,
    shape_of,
)

RELEASE_2_0 = (
    "release 2.0 of Z-Image's ControlNet, which is not supported. Use 2.1, as z-image-union."
)
_RELEASES = "bf16, int8, fp8 or GGUF"
_COMFY = {
    r"^all_(x_embedder|final_layer)\.2-1": r"\1",
    r"\.to_[qkv]$": ".qkv",
    r"\.to_out\.0$": ".out",
    r"\.norm_([qk])$": r".\1_norm",
}
_PATCH_LATENTS = 4
_CONTROL_LISTS = "control_layers", "control_noise_refiner"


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
    config = dict(_config(shapes, *_CONTROL_LISTS))
    steers_refiner = "control_noise_refiner.0.after_proj.weight" in shapes
    refiners = [*range(config["n_refiner_layers"])]
    config |= {
        "control_in_dim": first[1] // _PATCH_LATENTS,
        "control_layer_count": block_count(shapes, "control_layers"),
        "add_control_noise_refiner": "control_noise_refiner" if steers_refiner else None,
        "control_refiner_layers_places": refiners if steers_refiner else None,
    }
    yield "", config


def _controlnet_fault(name: str, shapes: Shapes, is_zero: Callable[[str], bool]) -> str | None:
    """Release 2.0 has 2.1's shapes, but runs its layers in place of its untrained refiners."""
    channels = shapes["control_all_x_embedder.2-1.weight"][1] // _PATCH_LATENTS
    if channels % 2 == 0:  # release 1, which takes no mask beside its latents
        return None
    if re.search(r"(?<![\d.])2[._]0(?!\d)", name):
        return f"is, by its name, {RELEASE_2_0}"
    layers, refiners = (f"{own}.0.before_proj.weight" for own in _CONTROL_LISTS)
    # A file whose weights are all zeros tells nothing.
    is_untrained = refiners not in shapes or (
        layers in shapes and is_zero(refiners) and not is_zero(layers)
    )
    return f"is {RELEASE_2_0}" if is_untrained else None


def _controlnet_settings(template: Config, told: Config) -> Config:
    """Only the catalog's has a template. Every published one spreads its blocks evenly."""
    config, depth = dict(told), template.get("n_layers", 30)
    step = math.ceil(depth / config.pop("control_layer_count"))
    places = template.get("control_layers_places") or [*range(0, depth, step)]
    return config | {"control_layers_places": places}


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
    blocks=_blocks(*_CONTROL_LISTS),
    settings=_controlnet_settings,
    fault=_controlnet_fault,
)
